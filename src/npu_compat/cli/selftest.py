"""``npu-compat selftest``: whether the cards compute what npu_compat relies on."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from npu_compat.cli import doctor, output
from npu_compat.core import hardware
from npu_compat.core.hardware import DEFAULT_EMULATED_CARDS
from npu_compat.diagnosis.doctor import machine, rules
from npu_compat.selftest import plan, runner
from npu_compat.selftest.results import Result

_JSON_VERSION = 1
_MOST_NOTE_LINES = 8
_COLOURS = {"pass": "green", "fail": "red", "skip": "yellow"}
_EMULATED = "These cards are emulated: the CPU does the work, so this confirms nothing about real cards."
_NO_CARD = "no Ascend card was found. `npu-compat doctor` says why; `--emulate` runs the selftest on emulated cards."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--emulate",
        type=int,
        nargs="?",
        const=DEFAULT_EMULATED_CARDS,
        metavar="N",
        help=f"run on N emulated cards ({DEFAULT_EMULATED_CARDS} if not given)",
    )
    parser.add_argument(
        "--only",
        action="extend",
        nargs="+",
        default=[],
        metavar="CHECK",
        help="groups or checks, such as matmul,attention.causal",
    )
    parser.add_argument("--bench", action="store_true", help="also measure speed and peak memory")
    parser.add_argument("--json", action="store_true", help="print the results as JSON, and the progress on stderr")
    parser.add_argument(
        "--timeout",
        type=doctor.seconds,
        default=180,
        metavar="SECONDS",
        help="time limit for each check (default: 180)",
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    groups: dict[str, list[str]] = {group: [] for group in (*plan.GROUPS, "bench")}
    for check in plan.CHECKS + plan.BENCHMARKS:
        groups[plan.group_of(check)].append(check.partition(".")[2])
    listing = (
        textwrap.fill(", ".join(names), 100, initial_indent=f"  {group:<13}", subsequent_indent=" " * 15)
        for group, names in groups.items()
    )
    statuses = "Exit status: 0 all passed, 1 a check failed or the doctor found a problem, 2 it could not run."
    parser.epilog = "\n".join(["groups and checks:", *listing, "", statuses])


def run(options: argparse.Namespace) -> int:
    try:
        checks = plan.chosen(options.only, options.bench)
    except ValueError as error:
        return output.could_not_run(error)
    if options.emulate is None and not hardware.has_card():
        return output.could_not_run(_NO_CARD)
    with contextlib.ExitStack() as cleanup:
        # So that a cancelled job still ends its workers and removes its folders.
        before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        cleanup.callback(signal.signal, signal.SIGTERM, before)
        environment: Mapping[str, str] = os.environ
        if options.emulate is not None:
            from npu_compat import emulator

            try:
                environment = cleanup.enter_context(emulator.session(options.emulate))
            except emulator.EmulatorError as error:
                return output.could_not_run(error)
        with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
            document = _test(checks, environment, options.timeout)
    if options.json:
        output.print_json(document, _JSON_VERSION)
    return output.ALL_WELL if document["ok"] else output.PROBLEM_FOUND


def _test(checks: Sequence[str], environment: Mapping[str, str], seconds: float) -> dict[str, object]:
    print("Examining the machine...", flush=True)
    # The large libraries take longer to import than an emulated selftest takes to run.
    facts = machine.examine(
        environment, max(seconds, 60), import_libraries=hardware.EMULATED_VARIABLE not in environment
    )
    verdicts = rules.judge(facts)
    doctor.print_verdicts(verdicts)
    cards = facts.probe("torch_npu")["count"] if facts.probe("torch_npu").get("started") else 0
    results: list[Result] = []
    if cards:
        where = f"{cards} {'emulated ' * facts.is_emulated}card{'s' * (cards > 1)}"
        print(f"\nRunning {len(checks)} check{'s' * (len(checks) > 1)} on {where}.", flush=True)
        batches = runner.run(checks, runner.Options(environment, cards, facts.is_emulated, seconds))
        with contextlib.closing(batches):
            for number, batch in enumerate(batches, 1):
                _print_check(f"[{number:>{len(str(len(checks)))}}/{len(checks)}]", max(map(len, checks)), batch)
                results += batch
    else:
        results = [Result(check, None, "skip", "not run: torch_npu could not start a card") for check in checks]
    problems = [verdict.name for verdict in verdicts if verdict.status == "problem"]
    counts = Counter(_status([result for result in results if result.check == check]) for check in checks)
    print(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped.")
    if not cards:
        print("No check ran, because torch_npu could not start a card.")
    if problems:
        print(f"The doctor found a problem with: {', '.join(problems)}.")
    if facts.is_emulated:
        print(_EMULATED)
    return {
        "emulated": facts.is_emulated,
        "ok": bool(cards) and not problems and not counts["fail"],
        "cards": cards,
        "doctor": [verdict._asdict() for verdict in verdicts],
        "results": [result.as_json() for result in results],
    }


def _status(results: Sequence[Result]) -> str:
    return next(status for status in ("fail", "skip", "pass") if any(result.status == status for result in results))


def _print_check(progress: str, width: int, results: Sequence[Result]) -> None:
    """One line for all cards, with the error nearest to its tolerance; then whatever needs more."""
    status = _status(results)
    notes = list(dict.fromkeys(note for result in results for note in result.notes))
    remarks = notes[:1]
    if measures := [measure for result in results for measure in result.measures]:
        worst = max(measures, key=lambda measure: (measure.share_of_tolerance, measure.tolerance))
        remarks.insert(0, f"error {worst.error:.1e}, tolerance {worst.tolerance:.1e}")
    cards_by_reason: dict[tuple[str, str | None], list[int | None]] = {}
    for result in results:
        if result.reason:
            cards_by_reason.setdefault((result.reason, result.remedy), []).append(result.card)
    details = []
    for (reason, remedy), cards in cards_by_reason.items():
        if status == "skip" and len(cards) == len(results):
            remarks.append(reason)
        else:
            where = "" if cards == [None] else f"card{'s' * (len(cards) > 1)} {', '.join(map(str, cards))}: "
            details += [where + reason, *filter(None, [remedy])]
    details += _first_of(notes[1:])
    for figures in zip(*(result.figures for result in results if result.figures), strict=True):
        values = [figure.value for figure in figures if figure.value is not None]
        if not values:
            remarks.append("emulated, so no figures")
            break
        spread = dict.fromkeys(
            f"{value:,.1f}" if value >= 10 else f"{value:.2f}" for value in (min(values), max(values))
        )
        details.append(f"{figures[0].what}: {' to '.join(spread)} {figures[0].unit}")
    line = f"{progress} {results[0].check:<{width}}  {output.paint(status, _COLOURS[status])}  {'; '.join(remarks)}"
    print(line.rstrip(), *(f"{' ' * len(progress)}   {detail}" for detail in details), sep="\n", flush=True)


def _first_of(notes: list[str]) -> list[str]:
    """A card that differs from our tables can give hundreds of notes. A check yields the most important first."""
    if len(notes) <= _MOST_NOTE_LINES:
        return notes
    shown = notes[: _MOST_NOTE_LINES - 1]
    return [*shown, f"and {len(notes) - len(shown)} more; --json has them all"]
