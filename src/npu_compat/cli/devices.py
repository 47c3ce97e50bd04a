"""``npu-compat devices``: the cards that a script started here would see."""

from __future__ import annotations

import argparse
import os
import sys

from npu_compat.cli import output
from npu_compat.core import hardware
from npu_compat.processes import cards, visible_devices

_JSON_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--count", action="store_true", help="print only how many there are")
    form.add_argument("--json", action="store_true", help="print the cards as JSON")


def _cards_at(ids: tuple[int, ...]) -> list[cards.Card]:
    found = {card.index: card for card in cards.list_cards(memory=True)} if ids else {}
    return [found.get(index) or cards.Card(index, "unknown") for index in ids]


def _print_cards(ids: tuple[int, ...]) -> None:
    rows = [("Device", "Card", "Name", "Memory used", "Health")]
    for position, card in enumerate(_cards_at(ids)):
        name = f"{card.name} (emulated)" if hardware.is_emulated() else card.name
        memory = f"{card.memory_used_mib} / {card.memory_total_mib} MiB" if card.memory_total_mib else "unknown"
        rows.append((f"cuda:{position}", str(card.index), name, memory, card.health or "unknown"))
    output.print_table(rows, {"OK": "green", "Warning": "yellow", "Alarm": "red", "Critical": "red"})


def run(options: argparse.Namespace) -> int:
    card_count = cards.count()
    chosen = visible_devices.selection(os.environ, card_count)
    if options.count:
        print(len(chosen.ids))
    elif options.json:
        listed = [card._asdict() for card in _cards_at(chosen.ids)]
        output.print_json({"emulated": hardware.is_emulated(), "cards": listed}, _JSON_VERSION)
    elif chosen.ids:
        _print_cards(chosen.ids)
    remark = (chosen.error or chosen.notice) if card_count else hardware.NO_CARD
    hidden = card_count - len(chosen.ids)
    if not remark and hidden and not (options.count and chosen.ids):
        variables = f"{visible_devices.CUDA} or {visible_devices.ASCEND}"
        remark = f"{variables} hides {hidden} of this machine's {card_count} cards."
    if remark:
        print(f"npu-compat: {remark}", file=sys.stderr)
    return output.ALL_WELL if chosen.ids else output.PROBLEM_FOUND
