"""Emulated Ascend cards: the real torch_npu over a CANN that lives in host memory.

``cann/`` stands in for CANN's libraries. ``guest/`` runs inside emulated processes, where it gives torch_npu's
operators CPU kernels; ``startup/`` puts it there. The rest prepares and watches those processes.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

from npu_compat.emulator.errors import EmulatorError
from npu_compat.emulator.sessions import session

if TYPE_CHECKING:
    from npu_compat.emulator.guest.counting import Counters

__all__ = ["EmulatorError", "counters", "session"]


def counters() -> Counters:
    """What this process has asked of its emulated cards."""
    if "npu_compat_emulator" not in sys.modules:
        raise EmulatorError("this process is not on emulated cards. Start it with `npu-compat run --emulate`.")
    return importlib.import_module("npu_compat_emulator.counting").COUNTERS
