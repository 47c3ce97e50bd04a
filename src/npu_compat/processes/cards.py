"""The machine's cards under their true names, found without torch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from npu_compat.core import hardware

if TYPE_CHECKING:
    import ctypes

_NPU_SMI_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/local/Ascend/driver/tools")
_NPU_SMI_SECONDS = 30
_ACL_HBM_MEMORY = 1
_MIB = 2**20


class Card(NamedTuple):
    """One device as torch counts them, so an A3 board is two. None is "unknown"."""

    index: int  # type: ignore[assignment]
    name: str
    memory_total_mib: int | None = None
    memory_used_mib: int | None = None
    utilization: int | None = None
    temperature: int | None = None
    power_watts: float | None = None
    bus_id: str | None = None
    health: str | None = None


def count() -> int:
    """How many cards there are, before any visible-device list."""
    return hardware.driver_card_count() or len(hardware.device_files())


def _whole(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _card_from(index: int, upper: list[str], lower: list[str]) -> Card:
    name = upper[0].split()[1]
    power, temperature, *_ = [*upper[2].split(), "", ""]
    figures = lower[2].replace("/", " / ").split()
    # The last pair is HBM where the chip has any, and its only memory otherwise.
    pairs = [(figures[at - 1], figures[at + 1]) for at in range(1, len(figures) - 1) if figures[at] == "/"]
    used, total = next((pair for pair in reversed(pairs) if _whole(pair[1])), ("", ""))
    return Card(
        index,
        name if name.startswith("Ascend") else f"Ascend{name}",
        memory_total_mib=_whole(total),
        memory_used_mib=_whole(used),
        utilization=_whole(figures[0]) if figures else None,
        temperature=_whole(temperature),
        power_watts=float(power) if power.replace(".", "", 1).isdecimal() else None,
        bus_id=lower[1] if ":" in lower[1] else None,
        health=upper[1],
    )


def parse_npu_smi(text: str) -> list[Card]:
    """Read ``npu-smi info``, which has two rows for each chip. Its ids can have gaps, so cards are numbered anew."""
    rows = []
    for line in text.splitlines():
        if "Process id" in line:
            break
        cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
        if len(cells) == 3 and cells[0][:1].isdecimal():
            rows.append(cells)
    pairs = [(upper, lower) for upper, lower in zip(rows[::2], rows[1::2], strict=False) if " " in upper[0]]
    return [_card_from(index, upper, lower) for index, (upper, lower) in enumerate(pairs)]


def _from_npu_smi() -> list[Card]:
    import shutil
    import subprocess

    command = shutil.which("npu-smi", path=os.pathsep.join([os.environ.get("PATH", ""), *_NPU_SMI_FOLDERS]))
    if command is None:
        return []
    try:
        done = subprocess.run(
            [command, "info"], capture_output=True, text=True, errors="replace", timeout=_NPU_SMI_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return parse_npu_smi(done.stdout)


def _with_memory(runtime: ctypes.CDLL, card: Card) -> Card:
    import ctypes

    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if runtime.aclrtSetDevice(card.index):
        return card
    failed = runtime.aclrtGetMemInfo(_ACL_HBM_MEMORY, ctypes.byref(free), ctypes.byref(total))
    runtime.aclrtResetDevice(card.index)
    if failed:
        return card
    return card._replace(memory_total_mib=total.value // _MIB, memory_used_mib=(total.value - free.value) // _MIB)


def _from_cann(memory: bool) -> list[Card]:
    import ctypes

    card_count = count()
    try:
        runtime = ctypes.CDLL("libascendcl.so")
        runtime.aclrtGetSocName.restype = ctypes.c_char_p
    except (OSError, AttributeError):
        return [Card(index, "Ascend NPU") for index in range(card_count)]
    name = (runtime.aclrtGetSocName() or b"Ascend NPU").decode()
    cards = [Card(index, name) for index in range(card_count)]
    if not memory or runtime.aclInit(None):
        return cards
    try:
        return [_with_memory(runtime, card) for card in cards]
    finally:
        runtime.aclFinalize()


def list_cards(memory: bool = False) -> list[Card]:
    """Every card, whatever the visible-device lists say.

    Without npu-smi, `memory` starts each card for a moment. Ask for it only in a process that will not use torch.
    """
    visible = os.environ.pop("ASCEND_RT_VISIBLE_DEVICES", None) if memory else None
    try:
        return _from_npu_smi() or _from_cann(memory)
    finally:
        if visible is not None:
            os.environ["ASCEND_RT_VISIBLE_DEVICES"] = visible
