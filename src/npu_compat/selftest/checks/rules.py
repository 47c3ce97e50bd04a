"""Each row of ascend/card_rules.tsv, asked of the card with the layer off."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from collections.abc import Sequence

import torch

from npu_compat.ascend import rules
from npu_compat.diagnosis import isolation
from npu_compat.selftest.bare_card import Answer, short
from npu_compat.selftest.checks.common import Setting, Yields
from npu_compat.selftest.results import Measure


def table(setting: Setting) -> Yields:
    return verdicts(ask_the_card())


def ask_the_card() -> list[Answer]:
    # Without the task queue, a refusal is raised by the call that caused it.
    environment = {**os.environ, "NPU_COMPAT": "0", "TASK_QUEUE_ENABLE": "0"}
    arguments = [str(torch.cuda.current_device())]
    with contextlib.closing(isolation.Child("npu_compat.selftest.bare_card", arguments, environment)) as child:
        while (ending := child.ending()) is None:
            time.sleep(0.1)
        answers = [Answer(**message) for message in child.new_messages()]
        if ending != "exited with status 0":
            place = f"after {answers[-1].operator} in {answers[-1].case}" if answers else "before its first answer"
            raise RuntimeError(f"the process that asks the card {ending} {place}\n{child.output()}")
    return answers


def _by_the_table(name: str, case: str | int) -> str:
    own = rules.of(name)
    if isinstance(case, int):
        return "refuses" if case > own.most_dimensions else "takes"
    dtype = getattr(torch, case)
    if dtype in own.refused:
        return "refuses"
    if any(row.rule == "pads" for row in rules.rows_by_operator().get(name, ())):
        return "pads"
    return own.gives.get(dtype, "takes").replace("input", case)


def unasked_rows(answers: Sequence[Answer]) -> list[rules.Row]:
    asked = collections.defaultdict(set)
    for name, case, _ in answers:
        asked[name].add(case)

    def is_asked(row: rules.Row) -> bool:
        cases = set().union(*(asked[name] for name in row.operators))
        return rules.EVERY in row.operators or bool(cases & set(map(short, row.dtypes)) if row.dtypes else cases)

    return [row for row in rules.rows() if not is_asked(row)]


def verdicts(answers: Sequence[Answer]) -> Yields:
    """A missing rule breaks programs, so it fails the check. A needless one only costs time, so it is a note."""
    wrong = collections.defaultdict(list)
    for name, case, outcome in answers:
        if outcome != (said := _by_the_table(name, case)):
            wrong[name, outcome, said].append(case if isinstance(case, str) else f"{case} dimensions")
    missing: list[str] = []
    needless: list[str] = []
    for (name, outcome, said), cases in wrong.items():
        kind, notes = ("needless", needless) if outcome == "takes" else ("missing", missing)
        difference = f"the card {_verb(outcome)}, and the table says it {_verb(said)}"
        notes.append(f"{kind} rule for {name} in {', '.join(cases)}: {difference}")
    unasked = [
        f"no call asks about {row.operators[0]} in {' '.join(map(short, row.dtypes))}" for row in unasked_rows(answers)
    ]
    if missing or needless or unasked:
        yield f"rules: {len(missing)} missing, {len(needless)} needless, {len(unasked)} not asked about"
    yield from (*missing, *needless, *unasked)
    yield Measure(f"rules that the table lacks, in {len(answers)} calls", len(missing), 0)


def _verb(outcome: str) -> str:
    return outcome if outcome in ("takes", "refuses", "pads") else f"gives {outcome}"
