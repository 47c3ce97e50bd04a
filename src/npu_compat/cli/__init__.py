"""The ``npu-compat`` command."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import npu_compat
from npu_compat.cli import terminal

# Each has a module of the same name here, with configure(parser) and run(options) -> exit status.
_COMMANDS = {
    "run": "run a script or command with the layer on, on real or emulated cards",
    "install": "install a project's requirements with pip, and keep torch and torch_npu",
    "devices": "list the cards",
    "doctor": "check the driver, CANN, torch and the libraries around them",
    "selftest": "check that the cards compute what npu_compat relies on",
    "explain": "find the cause of a failure in a log",
    "scan": "list what the layer cannot fix in a repository",
    "checkpoint": "verify or convert a Hugging Face checkpoint",
    "emulator": "set up the emulator",
}


def main(arguments: Sequence[str] | None = None) -> int:
    with terminal.control_codes_escaped():
        return _run_command(list(sys.argv[1:] if arguments is None else arguments))


def _run_command(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="npu-compat", description="Run PyTorch code written for CUDA on Ascend NPUs.")
    parser.color = False  # type: ignore[attr-defined]  # Python 3.14's coloured help would be escaped.
    parser.add_argument("--version", action="version", version=f"npu-compat {npu_compat.__version__}")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if arguments[:1] == [name]:  # Only the chosen command is imported.
            module = importlib.import_module(f"npu_compat.cli.{name}")
            module.configure(command)
            command.set_defaults(run_subcommand=module.run)
    options = parser.parse_args(arguments)
    try:
        status = int(options.run_subcommand(options))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return 128 + signal.SIGPIPE
    return status
