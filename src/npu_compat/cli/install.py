"""``npu-compat install``: pip install, without harm to torch and torch_npu."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from npu_compat.cli import output
from npu_compat.install import pip_process


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--dry-run] PIP_ARGUMENTS..."
    parser.add_argument("--dry-run", action="store_true", help="say what would be installed, and change nothing")
    parser.add_argument(
        "pip_arguments", nargs="*", metavar="PIP_ARGUMENTS", help="as for pip install: -r FILE, -e FOLDER, names"
    )
    parser.epilog = "Exit status: pip's if it fails; 1 if a usable package is still missing; 2 if pip could not start."
    parse = parser.parse_known_args

    # argparse would reorder or refuse pip's options, so it sees only a request for help.
    def parse_known_args(arguments: Sequence[str], namespace: Any = None) -> Any:
        options, _ = parse([word for word in arguments if word in ("-h", "--help")], namespace)
        options.pip_arguments = [word for word in arguments if word != "--"]
        return options, []

    parser.parse_known_args = parse_known_args  # type: ignore[assignment, method-assign]


def run(options: argparse.Namespace) -> int:
    if options.pip_arguments in ([], ["--dry-run"]):
        return output.could_not_run("say what to install, as in `npu-compat install -r requirements.txt`")
    try:
        status, set_aside = pip_process.install(options.pip_arguments)
    except pip_process.NoPip as error:
        return output.could_not_run(error)
    if set_aside:
        print(f"\n{output.paint('Set aside by npu-compat', 'bold')}")
    for requirement, source, reason, _ in set_aside:
        print(f"  {output.one_line(requirement)}, from {output.one_line(source)}\n      {output.one_line(reason)}")
    if status and set_aside:
        print(f"\n{output.paint('pip failed', 'red')}: its message is above this list.")
    missing = ", ".join(dict.fromkeys(output.one_line(each.requirement) for each in set_aside if each.is_missing))
    if missing and not status:
        print(f"\n{output.paint('Incomplete', 'red')}: the project still lacks {missing}. The list says what to do.")
        return output.PROBLEM_FOUND
    return status
