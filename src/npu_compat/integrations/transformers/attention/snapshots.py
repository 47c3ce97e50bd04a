"""Host copies of masks and boundaries: read from the card once in a forward pass, not once in each layer."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from npu_compat.ascend.torch_private import write_count

Array = NDArray[Any]

_serials = itertools.count(1)
_current_pass = 0


def _read(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """Integer copies of the tensors, for one wait on each device. A float tensor is taken for a mask."""
    arrays: dict[int, Array] = {}
    for device in {tensor.device for tensor in tensors}:
        group = list({id(tensor): tensor for tensor in tensors if tensor.device == device}.values())
        joined = torch.cat([(t != 0 if t.is_floating_point() else t).reshape(-1).long() for t in group]).cpu().numpy()
        parts = np.split(joined, np.cumsum([tensor.numel() for tensor in group])[:-1])
        arrays.update({id(tensor): part.reshape(tensor.shape) for tensor, part in zip(group, parts, strict=True)})
    return [arrays[id(tensor)] for tensor in tensors]


class Snapshot:
    """The values of one tensor, and what was worked out from them."""

    def __init__(self, tensor: torch.Tensor, values: Array, *, is_ours: bool = False) -> None:
        self.values, self.serial = values, next(_serials)
        self.derived: dict[Any, Any] = {}
        self._is_ours = is_ours  # Made for one pass by our mask function, so nobody refills it.
        self._writes, self._pass = write_count(tensor), _current_pass
        self._layers: set[int] = set()
        key = id(tensor)
        self._alive = weakref.ref(tensor, lambda _, forget=_snapshots.pop: forget(key, None))  # type: ignore[misc]
        _snapshots[key] = self

    def serves(self, tensor: torch.Tensor, layer: object) -> bool:
        if self._alive() is not tensor or self._writes != write_count(tensor):
            return False
        if self._is_ours:
            return True
        # Collectives and inference mode write without counting. A layer that asks again marks a new pass.
        if self._pass != _current_pass or id(layer) in self._layers:
            return False
        return layer is not None or self._writes is not None

    def used_by(self, layer: object) -> None:
        if layer is not None:
            self._layers.add(id(layer))


_snapshots: dict[int, Snapshot] = {}


def new_pass() -> None:
    global _current_pass
    _current_pass = next(_serials)


def once(tensor: torch.Tensor, layer: object, work_out: Callable[[torch.Tensor], Any]) -> Any:
    """`work_out(tensor)`, for a tensor too large to copy. The result must not hold on to the tensor."""
    snapshot = _snapshots.get(id(tensor))
    if snapshot is None or not snapshot.serves(tensor, layer):
        snapshot = Snapshot(tensor, np.empty(0))
        snapshot.derived[work_out] = work_out(tensor)
    snapshot.used_by(layer)
    return snapshot.derived[work_out]


def take(
    tensors: Sequence[torch.Tensor | None], layer: object, along: Sequence[torch.Tensor] = ()
) -> tuple[list[Snapshot | None], list[Array]]:
    """A snapshot of each of `tensors`, and the values of `along`, which share the one wait."""
    distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}
    found = {key: s for key, tensor in distinct.items() if (s := _snapshots.get(key)) and s.serves(tensor, layer)}
    missing = [tensor for key, tensor in distinct.items() if key not in found]
    arrays = _read([*missing, *along])
    found.update({id(tensor): Snapshot(tensor, values) for tensor, values in zip(missing, arrays, strict=False)})
    for snapshot in found.values():
        snapshot.used_by(layer)
    return [found.get(id(tensor)) for tensor in tensors], arrays[len(missing) :]
