"""Reads a mask or boundaries from the card once for all the layers of one forward pass.

What was read serves that pass and its recomputation in backward, and nothing else. Whatever writes to the tensor
between two passes is therefore seen, and a call outside every module reads for itself. Within a pass the tensor is read
again if its version counter has moved, or if one of the `silent_writers` has touched it.

No counter follows the writes to an inference tensor, to a CPU tensor that NumPy shares, or to a parameter's ``.data``,
so each call reads those. A caller that knows that its model leaves its inputs alone may name the pass with any object.
That pass then reads every kind of tensor once.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from npu_compat.attention import forward_pass as forward_passes
from npu_compat.attention.key_ranges import Array
from npu_compat.core.edits import Edits
from npu_compat.torch_internals import capture, silent_writers, torch_private

_Answer = TypeVar("_Answer")
_INTEGERS = (torch.int32, torch.int64)
# Readings are an attribute of the storage, so that a fresh view finds them and they are freed with the tensor.
_READINGS = "_npu_compat_readings"
_VIEWS_KEPT = 16
_epoch = object()


class HostCopy(NamedTuple):
    """A tensor's values as int64. It is hashed by value, so it can be the key of a cache."""

    shape: tuple[int, ...]
    data: bytes

    @property
    def values(self) -> Array:
        return np.frombuffer(self.data, np.int64).reshape(self.shape)


class _Reading(NamedTuple):
    """What is known of the values in one view of a storage."""

    answers: dict[Hashable, Any]
    version: int | None
    base_id: int  # Two tensors on one storage may each count their own versions.
    forward_pass: Callable[[], object] | None  # A weak reference, since a pass may hold the tensor.
    is_from_forward: bool
    epoch: object  # None for a tensor that we made from known values.


def watch(edits: Edits) -> None:
    silent_writers.prepare(edits, _forget)


def invalidate_all() -> None:
    """Ends the reuse of everything that has been read."""
    global _epoch
    _epoch = object()


def _forget(tensor: Tensor) -> None:
    vars(tensor.untyped_storage()).pop(_READINGS, None)


def _shows_every_write(tensor: Tensor) -> bool:
    if tensor.is_cpu or tensor.is_inference() or isinstance(torch_private.view_base(tensor), torch.nn.Parameter):
        return False
    return silent_writers.are_watched()


def _still_holds(reading: _Reading, tensor: Tensor, running: object, is_named: bool) -> bool:
    if reading.version != torch_private.write_count(tensor):
        return False
    if reading.epoch is None:
        return True
    if reading.epoch is not _epoch or not (is_named or _shows_every_write(tensor)):
        return False
    if reading.is_from_forward and torch_private.is_in_backward() and not tensor.is_inference():
        return True  # Checkpointing hands a recomputed layer detached tensors, which share the version counter.
    is_same_pass = running is not None and reading.forward_pass is not None and reading.forward_pass() is running
    return is_same_pass and (is_named or reading.base_id == id(torch_private.view_base(tensor)))


def _answers(tensor: Tensor, named_pass: object, is_ours: bool = False) -> dict[Hashable, Any]:
    """What is known to hold for the tensor's present values. The caller may add to it."""
    if not tensor.is_cpu and capture.is_capturing():
        raise RuntimeError(
            "attention needs the values of a mask or of boundaries on the card, which cannot be read during graph "
            "capture. Keep this call outside the graph."
        )
    if type(tensor) is not Tensor or not torch_private.has_storage(tensor):
        return {}
    if not tensor.is_cpu:
        silent_writers.start_watching()
    readings = vars(tensor.untyped_storage()).setdefault(_READINGS, {})
    view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    running = forward_passes.current() if named_pass is None else named_pass
    if view not in readings or not _still_holds(readings[view], tensor, running, named_pass is not None):
        if len(readings) >= _VIEWS_KEPT:
            readings.clear()
        readings[view] = _Reading(
            answers={},
            version=torch_private.write_count(tensor),
            base_id=id(torch_private.view_base(tensor)),
            forward_pass=None if running is None else weakref.ref(running),
            is_from_forward=not torch_private.is_in_backward(),
            epoch=None if is_ours else _epoch,
        )
    answers: dict[Hashable, Any] = readings[view].answers
    return answers


def once(tensor: Tensor, work_out: Callable[..., _Answer], *args: Hashable, forward_pass: object = None) -> _Answer:
    """`work_out(tensor, *args)`. The answer must not hold on to the tensor, or neither would ever be freed."""
    answers, key = _answers(tensor, forward_pass), (work_out, *args)
    if key not in answers:
        with capture.filling_a_cache():
            answers[key] = work_out(tensor, *args)
    return answers[key]


def read(tensors: Sequence[Tensor | None], forward_pass: object = None) -> list[HostCopy | None]:
    """A copy of each tensor, for one wait on each device. A float tensor is taken for a mask of zeros and ones."""
    distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}
    answers = {key: _answers(tensor, forward_pass) for key, tensor in distinct.items()}
    missing = [tensor for key, tensor in distinct.items() if HostCopy not in answers[key]]
    for device in {tensor.device for tensor in missing}:
        group = [tensor for tensor in missing if tensor.device == device]
        for tensor, copy in zip(group, copy_together(group), strict=True):
            answers[id(tensor)][HostCopy] = copy
    return [None if tensor is None else answers[id(tensor)][HostCopy] for tensor in tensors]


def copy_together(tensors: Sequence[Tensor]) -> list[HostCopy]:
    """Copies tensors from one device with one wait, and keeps nothing."""
    with capture.filling_a_cache():
        flat = [(tensor != 0 if tensor.is_floating_point() else tensor).reshape(-1).long() for tensor in tensors]
        parts = torch.cat(flat).cpu().split([tensor.numel() for tensor in tensors])
        return [HostCopy(tuple(each.shape), part.numpy().tobytes()) for each, part in zip(tensors, parts, strict=True)]


def with_known_values(tensor: Tensor, values: Array) -> Tensor:
    """A clone that is never read, since its values are on the host already and nobody else can refill it."""
    clone = tensor.clone()
    _answers(clone, None, is_ours=True)[HostCopy] = HostCopy(values.shape, values.astype(np.int64).tobytes())
    return clone


def integers(name: str, given: Any) -> tuple[int, ...]:
    """The entries of a one-dimensional integer tensor, or of a sequence on the host."""
    if not isinstance(given, Tensor):
        try:
            return tuple(map(operator.index, given))
        except TypeError:
            raise ValueError(f"{name} must be a tensor or a sequence of integers, not {given!r:.80}") from None
    if given.dim() != 1:
        raise ValueError(f"{name} must have one dimension, not shape {list(given.shape)}")
    return flattened(name, given)


def flattened(name: str, tensor: Tensor) -> tuple[int, ...]:
    """The entries of an integer tensor, row after row."""
    if tensor.dtype not in _INTEGERS:
        raise ValueError(f"{name} must have dtype int32 or int64, not {tensor.dtype}")
    return once(tensor, _entries)


def _entries(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.cpu().flatten().tolist())
