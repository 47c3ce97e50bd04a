"""A non-blocking copy to pinned memory is no wait. The synchronisation after it is one, and is counted."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch_npu

from . import kernels, syncs
from .counting import COUNTERS
from .operands import Operands

_pending = threading.Event()


def install() -> None:
    kernels.HOOKS.append(_note)
    for owner in (torch_npu.npu, torch_npu.npu.Stream, torch_npu.npu.Event):
        owner.synchronize = _counting(owner.synchronize)


def _note(operands: Operands, compute: Any, proceed: Callable[[], Any]) -> Any:
    if operands.name == "copy_" and syncs.is_queued_copy(*operands.given):
        _pending.set()
    return proceed()


def _counting(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def synchronize(*args: Any, **kwargs: Any) -> None:
        if _pending.is_set():
            _pending.clear()
            COUNTERS.calls["host_sync"] += 1
        original(*args, **kwargs)

    return synchronize
