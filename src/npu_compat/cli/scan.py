"""``npu-compat scan``: what the layer cannot fix in a repository."""

from __future__ import annotations

import argparse
from pathlib import Path

from npu_compat.cli import output
from npu_compat.diagnosis.scan.repository import Occurrence, ScanReport, scan

_JSON_VERSION = 1
_MOST_BLOCKING_PLACES, _MOST_OPTIONAL_PLACES = 10, 4


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", type=Path, help="a folder, or the script that you start; nothing is run"
    )
    parser.add_argument("--json", action="store_true", help="print every finding as JSON")
    parser.epilog = "Exit status: 0 no blocker was found, 1 one was, 2 PATH or its code could not be read."


def run(options: argparse.Namespace) -> int:
    try:
        result = scan(options.path)
    except (OSError, ValueError) as error:
        return output.could_not_run(f"cannot scan {options.path}: {getattr(error, 'strerror', None) or error}")
    if options.json:
        lists = {"findings": result.findings, "notes": result.notes, "skipped": result.skipped}
        lists["unfollowed"] = result.unfollowed
        document = {name: [entry._asdict() for entry in entries] for name, entries in lists.items()}  # type: ignore[attr-defined]
        output.print_json({"files_read": result.files_read, **document}, _JSON_VERSION)
    else:
        _print(result)
    if not all(finding.guarded for finding in result.findings):
        return output.PROBLEM_FOUND
    if result.read_nothing:
        return output.could_not_run(f"no code could be read in {options.path}, so the scan says nothing about it")
    return output.ALL_WELL


def _place(finding: Occurrence) -> str:
    return (
        f"{finding.file}:{finding.line}"
        if finding.cell is None
        else f"{finding.file}:cell {finding.cell}:{finding.line}"
    )


def _print_section(title: str, findings: list[Occurrence], most_places: int) -> None:
    causes: dict[tuple[str, str], list[Occurrence]] = {}
    for finding in findings:
        causes.setdefault((finding.what, finding.alternative), []).append(finding)
    if causes:
        print(f"{title}\n")
    for (what, alternative), places in causes.items():
        print(f"{output.paint(what, 'bold')}. {alternative}")
        shown = places[:most_places]
        output.print_table([(f"  {_place(each)}", *filter(None, [each.why_guarded]), each.text) for each in shown])
        if len(places) > most_places:
            print(f"  and {len(places) - most_places} more, which --json lists")
        print()


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _print(result: ScanReport) -> None:
    optional = [finding for finding in result.findings if finding.guarded and not finding.unsure]
    unsure = [finding for finding in result.findings if finding.unsure] + result.unfollowed
    blockers = [finding for finding in result.findings if not finding.guarded]
    # The blockers come last, so that they are still on the screen after a long list.
    _print_section(output.paint("OPTIONAL: a job can run without these", "green"), optional, _MOST_OPTIONAL_PLACES)
    title = "UNSURE: these stop a job that reaches them, and the scan cannot tell whether yours does"
    _print_section(output.paint(title, "yellow"), unsure, _MOST_OPTIONAL_PLACES)
    _print_section(output.paint("BLOCKERS: these stop a job", "red"), blockers, _MOST_BLOCKING_PLACES)
    if result.notes:
        first, more = result.notes[0], f" and {len(result.notes) - 1} more" if result.notes[1:] else ""
        print(
            f"{output.paint('note', 'dim')}: {output.one_line(_place(first))} ({first.text}){more}: {first.alternative}"
        )
    for file, reason in result.skipped:
        print(f"{output.paint('skipped', 'yellow')}: {output.one_line(file)}: {reason}")
    if result.read_nothing and not blockers:
        return
    blocking_causes = {finding.what for finding in blockers}
    found = _counted(len(blocking_causes), "blocker")
    if len(blockers) > len(blocking_causes):
        found += f" at {len(blockers)} places"
    for findings, words in (unsure, "more that may stop your job"), (optional, "optional"):
        if findings:
            found += (
                f", {len({finding.what for finding in findings})} {words if blockers else words.removeprefix('more ')}"
            )
    if unread := len({file for file, _ in result.skipped}):
        found += f"; {_counted(unread, 'file')} could not be read in full"
    elif not (result.findings or unsure):
        found = "nothing that the layer cannot fix"
    print(f"Read {_counted(result.files_read, 'file')}: {found}.")
