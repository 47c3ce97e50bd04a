"""``npu-compat run``."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from npu_compat.cli import output
from npu_compat.core import hardware
from npu_compat.core.hardware import DEFAULT_EMULATED_CARDS
from npu_compat.core.settings import COMPARE_FILE
from npu_compat.diagnosis.compare import results
from npu_compat.diagnosis.report import files
from npu_compat.processes.startup import environment_with_layer

# As in a shell.
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--emulate[=N]] [--report FILE] [--compare FILE] [--] COMMAND..."
    parser.allow_abbrev = False
    parser.add_argument(
        "--emulate",
        type=int,
        nargs="?",
        metavar="=N",
        help=f"run on N emulated cards ({DEFAULT_EMULATED_CARDS} if not given)",
    )
    parser.add_argument("--report", metavar="FILE", help="write the run's attention routes and fallbacks to FILE")
    parser.add_argument("--compare", metavar="FILE", help="check the card's operators against the CPU, and write FILE")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a .py script, or any command")
    parse = parser.parse_known_args

    # argparse would take the word after a bare --emulate for its value.
    def parse_known_args(arguments: Sequence[str], namespace: Any = None) -> Any:
        return parse(_with_card_count(arguments), namespace)

    parser.parse_known_args = parse_known_args  # type: ignore[assignment, method-assign]


def _with_card_count(arguments: Sequence[str]) -> list[str]:
    words = list(arguments)
    place = 0
    while place < len(words) and words[place].startswith("--") and words[place] != "--":
        if words[place] == "--emulate" and not "".join(words[place + 1 : place + 2]).isdigit():
            words[place] = f"--emulate={DEFAULT_EMULATED_CARDS}"
        place += 2 if words[place] in ("--emulate", "--report", "--compare") else 1
    return words


def run(options: argparse.Namespace) -> int:
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not words:
        return output.could_not_run("run needs a script or a command, as in `npu-compat run train.py`")
    environment = _with_our_python(os.environ)
    try:
        for path, writer in ((options.report, files), (options.compare, results)):
            environment.update({} if path is None else writer.variables_for_run(path))
    except ValueError as error:
        return output.could_not_run(error)
    comparison = None if options.compare is None else environment[COMPARE_FILE]
    command = _resolve(words, environment)
    try:
        if options.emulate is None:
            return _run_on_this_machine(command, environment, comparison)
        return _run_emulated(command, environment, options.emulate, comparison)
    except OSError as error:
        _say(f"cannot run {command[0]}: {error.strerror}")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def _with_our_python(environment: Mapping[str, str]) -> dict[str, str]:
    """Has ``python`` and ``torchrun`` mean this environment's, as activating it would."""
    folder, path = os.path.dirname(sys.executable), environment.get("PATH", os.defpath)
    if os.path.dirname(shutil.which("python3", path=path) or "") == folder:
        return dict(environment)
    return {**environment, "PATH": os.pathsep.join([folder, path])}


def _resolve(words: list[str], environment: Mapping[str, str]) -> list[str]:
    on_path = shutil.which(words[0], path=environment.get("PATH"))
    is_script = words[0].endswith(".py") and (os.path.exists(words[0]) or not on_path)
    if is_script or words[0] in ("-m", "-c"):
        return [sys.executable, *words]
    return [sys.executable, *words[1:]] if words[0] == "python" and not on_path else words


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # A closed pipe must not hide the command's exit status.
        print(f"npu-compat: {message}", file=sys.stderr, flush=True)


def _say_what_differed(comparison: str | None) -> None:
    if comparison is not None:
        try:
            _say("\n".join(results.summary(comparison)))
        except (OSError, ValueError) as error:
            _say(f"the comparison in {comparison} cannot be read: {error}")


def _run_on_this_machine(command: list[str], environment: Mapping[str, str], comparison: str | None) -> int:
    if not hardware.has_card():
        _say(f"the layer stays off: {hardware.NO_CARD}")
    if comparison is None:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, environment_with_layer(environment))
    from npu_compat.emulator import supervisor

    # This process stays beside the command, to print the summary.
    status = supervisor.supervise(command, environment_with_layer(environment), end_leftovers=False)
    _say_what_differed(comparison)
    return supervisor.end_like(status)


def _run_emulated(command: list[str], environment: Mapping[str, str], cards: int, comparison: str | None) -> int:
    from npu_compat.emulator import EmulatorError, sessions, supervisor

    try:
        with contextlib.ExitStack() as cleanup:
            emulated = cleanup.enter_context(sessions.session(cards, environment))
            # Held from here, so that a first build can still be interrupted, and until the session is gone.
            with supervisor.signals_held(), cleanup:
                _say(
                    f"running on {cards} emulated card{'s' * (cards > 1)}: the CPU does the work, so times mean nothing"
                )
                status = supervisor.supervise(command, environment_with_layer(emulated))
                _say(_summary(sessions.tally(emulated)))
                _say_what_differed(comparison)
    except EmulatorError as error:
        return output.could_not_run(error)
    return supervisor.end_like(status)


def _summary(tally: Mapping[str, Mapping[str, int]]) -> str:
    lines = ["what reached the emulated cards, from all processes:"]
    for kind, title in (("attention", "attention launches"), ("collective", "HCCL collectives")):
        counts = ", ".join(f"{name} x {count}" for name, count in tally[kind].items())
        lines.append(f"  {title}: {counts or 'none'}")
    return "\n".join(lines)
