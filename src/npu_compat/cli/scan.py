"""``npu-compat scan``: what the layer cannot fix in a repository."""

from __future__ import annotations

import argparse
from pathlib import Path

from npu_compat.cli import output
from npu_compat.diagnosis.scan.repository import Occurrence, ScanReport, scan

_JSON_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", type=Path, help="a folder or one file; nothing in it is run")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.epilog = "Exit status: 0 nothing found, or only guarded uses; 1 something to port; 2 PATH could not be read."


def run(options: argparse.Namespace) -> int:
    try:
        result = scan(options.path)
    except (OSError, ValueError) as error:
        return output.could_not_run(f"cannot scan {options.path}: {getattr(error, 'strerror', None) or error}")
    if options.json:
        lists = {"findings": result.findings, "notes": result.notes, "skipped": result.skipped}
        document = {name: [entry._asdict() for entry in entries] for name, entries in lists.items()}  # type: ignore[attr-defined]
        output.print_json({"files_read": result.files_read, **document}, _JSON_VERSION)
    else:
        _print(result)
    return output.ALL_WELL if all(finding.guarded for finding in result.findings) else output.PROBLEM_FOUND


def _place(finding: Occurrence) -> str:
    return (
        f"{finding.file}:{finding.line}"
        if finding.cell is None
        else f"{finding.file}:cell {finding.cell}:{finding.line}"
    )


def _print(result: ScanReport) -> None:
    groups: dict[tuple[str, str], list[Occurrence]] = {}
    for finding in result.findings:
        groups.setdefault((finding.what, finding.alternative), []).append(finding)
    for (what, alternative), findings in groups.items():
        print(f"{output.paint(what, 'bold')}. {alternative}")
        rows = [(f"  {_place(finding)}", "guarded" if finding.guarded else "", finding.text) for finding in findings]
        output.print_table(rows, {"guarded": "green"})
        print()
    for note in result.notes:
        print(f"{output.paint('note', 'dim')}: {_place(note)} ({note.text}): {note.alternative}")
    for file, reason in result.skipped:
        print(f"{output.paint('skipped', 'yellow')}: {file}: {reason}")
    guarded = sum(finding.guarded for finding in result.findings)
    found = f"{len(result.findings) - guarded} to port" + (f", {guarded} behind a check" if guarded else "")
    files = f"{result.files_read} file{'s' * (result.files_read != 1)}"
    print(f"Read {files}: {found if result.findings else 'nothing that the layer cannot fix'}.")
