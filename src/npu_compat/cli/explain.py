"""``npu-compat explain``: the known Ascend errors in a log."""

from __future__ import annotations

import argparse
import sys

from npu_compat.cli import output
from npu_compat.diagnosis.errors import log_text
from npu_compat.diagnosis.errors.search import Finding, find_in_blocks

_JSON_VERSION = 1
_COLOURS = {"cause": "red", "symptom": "yellow", "warning": "dim"}
_RANKS_SHOWN = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="FILE", help="a log, plain or compressed with gzip, bzip2 or xz; - is stdin")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.epilog = "Exit status: 0 no known error, 1 some found, 2 the log could not be read."


def run(options: argparse.Namespace) -> int:
    try:
        with open(0 if options.log == "-" else options.log, "rb", closefd=options.log != "-") as stream:
            if not stream.peek(1):
                print("npu-compat: the log is empty. Errors go to stderr, which 2>&1 adds to it.", file=sys.stderr)
            log = log_text.Log(stream)
            findings = find_in_blocks(log.blocks())
    except (OSError, log_text.UnreadableLog) as error:
        return output.could_not_run(f"cannot read {options.log}: {getattr(error, 'strerror', None) or error}")
    if log.why_incomplete:
        message = f"{options.log} is cut short or damaged ({log.why_incomplete})"
        if not findings:
            return output.could_not_run(f"{message}, and the part before that holds no known error")
        print(f"npu-compat: {message}. These findings are from the part before that.", file=sys.stderr)
    if options.json:
        listed = [finding.as_json() for finding in findings]
        output.print_json({"findings": listed, "complete": not log.why_incomplete}, _JSON_VERSION)
    elif not findings:
        print("No known Ascend error was found.")
    else:
        print("\n\n".join(_described(number, finding) for number, finding in enumerate(findings, 1)))
    return output.PROBLEM_FOUND if findings else output.ALL_WELL


def _described(number: int, finding: Finding) -> str:
    where = f"line {finding.line}" if finding.count == 1 else f"{finding.count} times, first at line {finding.line}"
    if ranks := list(map(str, finding.ranks)):
        more = f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else ""
        where += f"; rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:_RANKS_SHOWN])}{more}"
    kind = finding.error.kind
    return (
        f"{number}. {output.paint(f'{kind:<7}', _COLOURS[kind])}  {finding.cause}\n"
        f"   remedy   {finding.remedy}\n"
        f"   where    {where}\n"
        f"   log      {output.paint(finding.text, 'dim')}"
    )
