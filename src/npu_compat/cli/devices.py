"""``npu-compat devices``: the cards that a script started here would see."""

from __future__ import annotations

import argparse
import os
import sys

from npu_compat.cli import output
from npu_compat.core import hardware
from npu_compat.processes import cards, visible_devices


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", action="store_true", help="print only how many there are")


def _print_cards(ids: tuple[int, ...]) -> None:
    found = {card.index: card for card in cards.list_cards(memory=True)}
    rows = [("Device", "Card", "Name", "Memory used", "Health")]
    for position, index in enumerate(ids):
        card = found.get(index) or cards.Card(index, "unknown")
        name = f"{card.name} (emulated)" if hardware.is_emulated() else card.name
        memory = f"{card.memory_used_mib} / {card.memory_total_mib} MiB" if card.memory_total_mib else "unknown"
        rows.append((f"cuda:{position}", str(index), name, memory, card.health or "unknown"))
    output.print_table(rows, {"OK": "green", "Warning": "yellow", "Alarm": "red", "Critical": "red"})


def run(options: argparse.Namespace) -> int:
    card_count = cards.count()
    chosen = visible_devices.selection(os.environ, card_count)
    if options.count:
        print(len(chosen.ids))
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
