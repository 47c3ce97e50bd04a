"""``npu-compat doctor``: what is installed, what is wrong with it, and the remedies."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Sequence

from npu_compat.cli import output
from npu_compat.diagnosis.doctor import machine, rules
from npu_compat.diagnosis.doctor.verdict import Verdict

_JSON_VERSION = 1
_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red", "absent": "dim", "unknown": "dim"}


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"give a positive number of seconds, not {text}")
    return value


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout", type=seconds, default=60, metavar="SECONDS", help="time limit for each probe (default: 60)"
    )
    parser.epilog = "Exit status: 0 all is well, 1 a problem or a warning, 2 the doctor could not run."


def run(options: argparse.Namespace) -> int:
    try:
        facts = machine.examine(os.environ, options.timeout)
    except OSError as error:
        return output.could_not_run(f"the probes could not be started: {error}")
    verdicts = rules.judge(facts)
    is_well = not any(verdict.needs_attention for verdict in verdicts)
    if options.json:
        checks = [verdict._asdict() for verdict in verdicts]
        output.print_json({"emulated": facts.is_emulated, "ok": is_well, "checks": checks}, _JSON_VERSION)
    else:
        print_verdicts(verdicts)
        if is_well:
            print("\nAll is well. `npu-compat selftest` checks what the cards compute.")
    return output.ALL_WELL if is_well else output.PROBLEM_FOUND


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    output.print_table([(verdict.name, verdict.status, verdict.detail) for verdict in verdicts], _COLOURS)
    if remedies := [verdict for verdict in verdicts if verdict.remedy]:
        print(f"\n{output.paint('Remedies', 'bold')}")
        for verdict in remedies:
            print(f"  {verdict.name}: {verdict.remedy}")
