"""Answers the nvidia-smi commands with which scripts count and choose cards."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from npu_compat.core import hardware
from npu_compat.processes import cards, derived, visible_devices
from npu_compat.processes.cards import Card

# nvidia-smi's own exit statuses.
_INVALID_ARGUMENT, _NOT_FOUND = 2, 6
_UNKNOWN = "[N/A]"
_ANSWERED = "no argument, -L, --list-gpus, and --query-gpu=FIELDS --format=csv[,noheader][,nounits] [-i IDS]"


class _Field(NamedTuple):
    read: Callable[[Card], object]
    unit: str = ""


def _free_memory(card: Card) -> int | None:
    if card.memory_total_mib is None or card.memory_used_mib is None:
        return None
    return card.memory_total_mib - card.memory_used_mib


FIELDS = {
    "index": _Field(lambda card: card.index),
    "name": _Field(lambda card: card.name),
    "memory.total": _Field(lambda card: card.memory_total_mib, "MiB"),
    "memory.used": _Field(lambda card: card.memory_used_mib, "MiB"),
    "memory.free": _Field(_free_memory, "MiB"),
    "utilization.gpu": _Field(lambda card: card.utilization, "%"),
    "temperature.gpu": _Field(lambda card: card.temperature),
    "power.draw": _Field(lambda card: None if card.power_watts is None else f"{card.power_watts:.2f}", "W"),
    "pci.bus_id": _Field(lambda card: card.bus_id),
}
# Asked for beside the others by monitors. nvidia-smi itself answers [N/A] for what a card does not report.
UNREPORTED = {
    "uuid": "",
    "serial": "",
    "driver_version": "",
    "display_active": "",
    "display_mode": "",
    "temperature.memory": "",
    "utilization.memory": "%",
    "fan.speed": "%",
    "power.limit": "W",
}
_OVERVIEW = ("memory.used", "memory.total", "utilization.gpu")
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_serial": "serial", "gpu_bus_id": "pci.bus_id"}


class _Refusal(Exception):
    def __init__(self, message: str, status: int = _INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.status = status


def _read_options(arguments: Sequence[str]) -> dict[str, str]:
    options = {}
    remaining = iter(arguments)
    for argument in remaining:
        name, has_value, value = argument.partition("=")
        if argument in ("-L", "--list-gpus"):
            options["--list-gpus"] = ""
        elif name in ("--query-gpu", "--format", "-i", "--id"):
            value = value if has_value else next(remaining, "")
            if not value:
                raise _Refusal(f"{name} needs a value.")
            options["--id" if name == "-i" else name] = value
        else:
            raise _Refusal(f"{argument} is not supported. It answers {_ANSWERED}. For more, use `npu-smi info`.")
    if "--query-gpu" in options and "--list-gpus" in options:
        raise _Refusal("--query-gpu and --list-gpus exclude each other.")
    if "--format" in options and "--query-gpu" not in options:
        raise _Refusal("--format needs --query-gpu=FIELDS.")
    return options


def _usable_cards(memory: bool) -> list[Card]:
    """nvidia-smi ignores CUDA_VISIBLE_DEVICES. But no script can reach a card that the Ascend variable hides."""
    environment = dict(os.environ)
    os.environ.pop(visible_devices.ASCEND, None)
    found = cards.list_cards(memory)
    if derived.chosen_by_user(visible_devices.ASCEND, environment):
        ids = visible_devices.selection(environment, len(found)).ids
        found = [card for card in found if card.index in ids]
    if not found:
        raise _Refusal("No devices were found.", _NOT_FOUND)
    return found


def _chosen(found: list[Card], ids: str | None) -> list[Card]:
    if ids is None:
        return found
    by_id = {str(card.index): card for card in found}
    wanted = [entry.strip() for entry in ids.split(",")]
    if missing := [entry for entry in wanted if entry not in by_id]:
        raise _Refusal(f"There is no card {missing[0]!r}. The cards are {', '.join(by_id)}.", _NOT_FOUND)
    return [by_id[entry] for entry in wanted]


def _cell(field: _Field, card: Card, units: bool) -> str:
    value = field.read(card)
    if value is None:
        return _UNKNOWN
    return f"{value} {field.unit}" if units and field.unit else str(value)


def _query(options: dict[str, str]) -> list[str]:
    style = {word.strip() for word in options.get("--format", "").split(",")}
    if "csv" not in style or style - {"csv", "noheader", "nounits"}:
        raise _Refusal("--query-gpu needs --format=csv, to which noheader and nounits may be added.")
    names = [_ALIASES.get(name.strip(), name.strip()) for name in options["--query-gpu"].split(",")]
    known = {**FIELDS, **{name: _Field(lambda _: None, unit) for name, unit in UNREPORTED.items()}}
    known["count"] = _Field(lambda _: len(found))
    if unknown := [name for name in names if name not in known]:
        raise _Refusal(f'Field "{unknown[0]}" is not a valid field to query. The fields are: {", ".join(known)}.')
    found = _usable_cards(memory=any(name.startswith("memory.") for name in names))
    header = ", ".join(f"{name} [{known[name].unit}]" if known[name].unit else name for name in names)
    rows = [
        ", ".join(_cell(known[name], card, "nounits" not in style) for name in names)
        for card in _chosen(found, options.get("--id"))
    ]
    return rows if "noheader" in style else [header, *rows]


def _list(options: dict[str, str]) -> list[str]:
    label = ", emulated" if hardware.is_emulated() else ""
    found = _chosen(_usable_cards(memory=False), options.get("--id"))
    return [f"GPU {card.index}: {card.name} (UUID: N/A{label})" for card in found]


def _overview(options: dict[str, str]) -> list[str]:
    label = "emulated Ascend" if hardware.is_emulated() else "Ascend"
    lines = [f"npu_compat's stand-in for nvidia-smi. These are {label} NPUs; `npu-smi info` says more."]
    for card in _chosen(_usable_cards(memory=True), options.get("--id")):
        used, total, busy = (_cell(FIELDS[name], card, True) for name in _OVERVIEW)
        lines.append(f"{card.index:>3}  {card.name}  memory {used} / {total}  utilization {busy}")
    return lines


def main(arguments: Sequence[str]) -> int:
    try:
        options = _read_options(arguments)
        answer = _query if "--query-gpu" in options else _list if "--list-gpus" in options else _overview
        lines = answer(options)
    except _Refusal as refusal:
        # Not on stdout, where `| wc -l` would count it as a card.
        print(f"nvidia-smi (npu_compat's stand-in, for Ascend NPUs): {refusal}", file=sys.stderr)
        return refusal.status
    print("\n".join(lines))
    return 0
