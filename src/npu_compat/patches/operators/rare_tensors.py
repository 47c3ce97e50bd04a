"""Records which rare dtypes and ranks have reached a card, so that only their programs pay for guards.

The wrappers of the factories, of ``.to`` and those in sources.py call `record`. guards.py listens.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import callers, routes
from npu_compat.core.edits import Edits
from npu_compat.torch_internals import torch_private
from npu_compat.torch_internals.cards import on_card

PLAIN_RANK = 5
"""A tensor of this rank suits every operator, even after indexing with None, which no wrapper sees, has added one."""
FLOAT8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz})
SMALL_INTEGERS = frozenset({torch.int32, torch.int16, torch.int8, torch.uint8})
WATCHED: set[object] = set()
"""The dtypes whose tensors the wrappers must hand to `record`. It is empty while the patch is off."""

# torch also takes these Python types as dtypes.
_PYTHON_DTYPES: dict[object, torch.dtype] = {float: torch.float64, complex: torch.complex128}
# These stay watched after their first tensor, because each large one is counted.
_SLOW = frozenset({torch.float64, torch.complex128, *_PYTHON_DTYPES})
_RARE = frozenset({torch.complex64, *_SLOW, *FLOAT8, *SMALL_INTEGERS})
_LARGE = 2**14  # Elements.

Listener = Callable[[frozenset[torch.dtype], int], None]
"""It is given the rare dtypes and the highest rank so far."""

_seen: frozenset[torch.dtype] = frozenset()
_highest_rank = PLAIN_RANK
_listeners: list[Listener] = []
_lock = threading.RLock()


def start(edits: Edits) -> None:
    """What was seen before ``deactivate()`` still counts, since those tensors may still be on a card."""
    WATCHED.update(_RARE - _seen, _SLOW)
    edits.on_undo(WATCHED.clear)


def is_on() -> bool:
    return bool(WATCHED)


def listen(edits: Edits, listener: Listener) -> None:
    """Call `listener` now, and after each change."""
    with _lock:
        _listeners.append(listener)
        edits.on_undo(lambda: _listeners.remove(listener))
        listener(_seen, _highest_rank)


def forget() -> None:
    """Start again, as if no rare tensor had reached a card."""
    with _lock:
        if is_on():
            WATCHED.update(_RARE)
            _publish(frozenset(), PLAIN_RANK)


def record(tensor: Any) -> Any:
    """Record a new tensor, which is returned."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    with torch_private.no_torch_function():
        if tensor.is_cpu or (tensor.dtype not in WATCHED and tensor.ndim <= _highest_rank) or not on_card(tensor):
            return tensor
        # torch.jit.trace would record the size, and then fail its check that two traces are alike.
        is_counted = type(tensor) is torch.Tensor and not torch.jit.is_tracing()
        dtype, rank, size = tensor.dtype, tensor.ndim, tensor.numel() if is_counted else 0
    if rank == 0 and dtype is torch.float64 and _is_loss_scale():
        return tensor
    expect(dtype)
    expect_rank(rank)
    if dtype in _SLOW and size >= _LARGE and is_on():
        name = str(dtype).removeprefix("torch.")
        why = f"a large {name} tensor is on the card, which computes in {name} slowly or not at all. Prefer 32 bits."
        routes.fallback("costly", f"large {name} tensor", why)
    return tensor


def expect(dtype: Any) -> None:
    """Record a dtype that an operator is about to compute in on a card."""
    dtype = _PYTHON_DTYPES.get(dtype, dtype)
    if dtype in _seen or dtype not in WATCHED:
        return
    with _lock:
        _publish(_seen | {dtype}, _highest_rank)
        if not torch.jit.is_tracing():  # Its check compares two traces, down to the lines of our wrappers.
            WATCHED.difference_update({dtype} - _SLOW)


def expect_rank(rank: int) -> None:
    if rank > _highest_rank and is_on():
        with _lock:
            _publish(_seen, max(rank, _highest_rank))


def _publish(dtypes: frozenset[torch.dtype], rank: int) -> None:
    global _seen, _highest_rank
    # Other threads read the record without the lock, so it changes only after the guards stand.
    for listener in _listeners:
        listener(dtypes, rank)
    _seen, _highest_rank = dtypes, rank


def _is_loss_scale() -> bool:
    """GradScaler inverts its scale in float64 at each step, which a card can do."""
    return callers.calling_module().endswith("grad_scaler")
