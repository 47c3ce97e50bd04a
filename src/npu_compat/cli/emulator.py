"""``npu-compat emulator setup``."""

from __future__ import annotations

import argparse
import os

from npu_compat.cli import output
from npu_compat.emulator import EmulatorError, installer, stack


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser(
        "setup",
        help="build the emulator, and fetch the torch_npu that fits this Python's torch",
        description="Build the emulator and fetch the torch_npu that fits this Python's torch, both into "
        "$XDG_CACHE_HOME/npu-compat (by default under ~/.cache). "
        f"If torch is missing, torch {stack.DEFAULT_TORCH} is installed into this Python's environment first.",
    )


def run(options: argparse.Namespace) -> int:
    try:
        installer.set_up(os.environ, lambda line: print(line, flush=True))
    except EmulatorError as error:
        return output.could_not_run(error)
    print("The emulator is ready: npu-compat run --emulate script.py")
    return output.ALL_WELL
