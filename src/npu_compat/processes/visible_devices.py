"""Which cards CUDA_VISIBLE_DEVICES and ASCEND_RT_VISIBLE_DEVICES select."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from npu_compat.processes import derived

CUDA, ASCEND = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
# These entries end a list without being a mistake. Slurm sets NoDevFiles for a job with no GPU.
_HIDES_THE_REST = ("", "NoDevFiles")


class Selection(NamedTuple):
    ids: tuple[int, ...]  # Ascending. The first is cuda:0.
    notice: str | None = None  # How the selected cards differ from the list as it was written.
    error: str | None = None  # Why a list that asks for cards selects none.

    def as_list(self) -> str:
        return ",".join(map(str, self.ids))


def _leading_digits(text: str) -> str:
    return "".join(takewhile("0123456789".__contains__, text))


def _no_such_card(card: int, card_count: int) -> str:
    there_are = {0: "no card", 1: "only card 0"}.get(card_count, f"{card_count} cards, 0 to {card_count - 1}")
    return f"card {card} does not exist: this machine has {there_are}"


def _outcome(variable: str, value: str, ids: list[int], fault: str | None) -> Selection:
    ascending = tuple(sorted(ids))
    if fault and not ids:
        return Selection((), error=f"{variable}={value} selects no card, because {fault}.")
    remarks = [f"is cut short, because {fault}"] if fault else []
    if list(ascending) != ids:
        remarks.append("changes order, because Ascend numbers cards in ascending order only")
    if not remarks:
        return Selection(ascending)
    mapping = ", ".join(f"cuda:{position} is card {card}" for position, card in enumerate(ascending))
    return Selection(ascending, notice=f"{variable}={value} {', and '.join(remarks)}. So {mapping}.")


def parse_cuda(value: str, card_count: int) -> Selection:
    """Read the list as CUDA does: it ends at the first entry that names no card, and a repeat voids it."""
    ids: list[int] = []
    fault = None
    for entry in map(str.strip, value.split(",")):
        digits = _leading_digits(entry.removeprefix("+"))
        if entry in _HIDES_THE_REST or (entry[0] == "-" and _leading_digits(entry[1:])):
            break
        if entry.startswith(("GPU-", "MIG-")):
            fault = "Ascend cards cannot be selected by UUID: use the numbers that `npu-compat devices` lists"
        elif not digits:
            fault = f"{entry!r} is not a card number: write numbers with commas, such as 0,1"
        elif int(digits) in ids:
            ids, fault = [], f"it names card {int(digits)} twice"
        elif int(digits) >= card_count:
            fault = _no_such_card(int(digits), card_count)
        if fault:
            break
        ids.append(int(digits))
        if entry.removeprefix("+") != digits and "," not in value:
            fault = f"only the number at the start of {entry!r} counts: write numbers with commas, such as 0,1"
    return _outcome(CUDA, value, ids, fault)


def parse_ascend(value: str, card_count: int) -> Selection:
    """Read the list as CANN does: it ends at the first character that is no digit or comma, and must ascend."""
    ids: list[int] = []
    fault = None
    for entry in value.split(","):
        digits = _leading_digits(entry)
        if digits and ids and int(digits) <= ids[-1]:
            ids, fault = [], "its ids must be strictly ascending"
        elif digits and int(digits) >= card_count:
            fault = _no_such_card(int(digits), card_count)
        elif digits:
            ids.append(int(digits))
        if digits != entry and entry not in (*_HIDES_THE_REST, "-1"):
            fault = fault or "it takes digits and commas only"
        if fault or not digits:
            break
    return _outcome(ASCEND, value, ids, fault)


def in_ascending_order(value: str) -> str:
    """A plain list of distinct numbers, sorted. Anything else is returned as it is."""
    entries = value.split(",")
    if all(entry and entry == _leading_digits(entry) for entry in entries) and len(set(entries)) == len(entries):
        return ",".join(sorted(entries, key=int))
    return value


def selection(environment: Mapping[str, str], card_count: int) -> Selection:
    """The cards that a process with the layer gets in this environment."""
    cuda = environment.get(CUDA)
    if not derived.chosen_by_user(ASCEND, environment):
        return Selection(tuple(range(card_count))) if cuda is None else parse_cuda(cuda, card_count)
    ascend = environment[ASCEND]
    ordered = in_ascending_order(ascend)  # The layer sorts the list before CANN reads it.
    chosen = parse_ascend(ordered, card_count)
    if ordered != ascend and not (chosen.notice or chosen.error):
        chosen = _outcome(ASCEND, ascend, [int(entry) for entry in ascend.split(",")], None)
    if cuda is not None and not chosen.notice and parse_cuda(cuda, card_count).ids != chosen.ids:
        notice = (
            f"{CUDA}={cuda} is ignored, because {ASCEND}={ascend} is set and wins. "
            "If a launcher set that, start the launcher under `npu-compat run`."
        )
        return chosen._replace(notice=notice)
    return chosen
