"""Reads a mask or boundaries from the card once for all the layers of one forward pass.

What was read serves that pass and its recomputation in backward, and nothing else. Whatever writes to the tensor
between two passes is therefore seen, and a call outside every module reads for itself. Within a pass the tensor is read
again if its version counter has moved, or if one of the `silent_writers` has touched it.

No counter follows the writes to an inference tensor, to a parameter's ``.data``, or to memory that another tensor or
NumPy shares, so each call reads those. A caller that knows that its model leaves its inputs alone may name the pass
with any object. That pass then reads every kind of tensor once.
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


class _Reading:
    """What is known of the values in one view of a storage."""

    def __init__(self, tensor: Tensor, forward_pass: object) -> None:
        self.answers: dict[Hashable, Any] = {}
        self.is_ours = False  # We made the tensor ourselves, from known values.
        self._epoch, self._version = _epoch, torch_private.write_count(tensor)
        self._is_from_forward = not torch_private.is_in_backward()
        # These references are weak, since the tensor's storage holds this reading.
        self._forward_pass = None if forward_pass is None else weakref.ref(forward_pass)
        self._base = weakref.ref(torch_private.view_base(tensor)) if _shows_every_write(tensor) else None

    def still_holds(self, tensor: Tensor, running: object, is_named: bool) -> bool:
        if self._epoch is not _epoch or self._version != torch_private.write_count(tensor):
            return False
        if self.is_ours and self._is_from(forward_passes.current()):
            return True
        if is_named and self._is_from(running):
            return True
        if self._base is None or not silent_writers.are_watched():
            return False
        if self._is_from_forward and torch_private.is_in_backward():
            return True  # Checkpointing hands a recomputed layer detached tensors, which share the version counter.
        return self._is_from(running) and self._base() is torch_private.view_base(tensor)

    def _is_from(self, running: object) -> bool:
        return running is not None and self._forward_pass is not None and self._forward_pass() is running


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
    return not torch_private.has_other_aliases(tensor)


def _reading(tensor: Tensor, named_pass: object) -> _Reading | None:
    """What is known to hold for the tensor's present values. None for a tensor on which nothing can be kept."""
    if not tensor.is_cpu and capture.is_capturing():
        raise RuntimeError(
            "attention needs the values of a mask or of boundaries on the card, which cannot be read during graph "
            "capture. Keep this call outside the graph."
        )
    if type(tensor) is not Tensor or not torch_private.has_storage(tensor):
        return None
    if not tensor.is_cpu:
        silent_writers.start_watching()
    readings: dict[Hashable, _Reading] = vars(tensor.untyped_storage()).setdefault(_READINGS, {})
    view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    running = forward_passes.current() if named_pass is None else named_pass
    reading = readings.get(view)
    if reading is None or not reading.still_holds(tensor, running, is_named=named_pass is not None):
        if len(readings) >= _VIEWS_KEPT:
            readings.clear()
        reading = readings[view] = _Reading(tensor, running)
    return reading


def _answers(tensor: Tensor, named_pass: object) -> dict[Hashable, Any]:
    reading = _reading(tensor, named_pass)
    return {} if reading is None else reading.answers


def once(tensor: Tensor, work_out: Callable[..., _Answer], *args: Hashable) -> _Answer:
    """`work_out(tensor, *args)`. The answer must not hold on to the tensor, or neither would ever be freed."""
    answers, key = _answers(tensor, None), (work_out, *args)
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
    """A clone that this forward pass need not read, since its values are on the host already."""
    clone = tensor.clone()
    reading = _reading(clone, None)
    if reading is not None:
        reading.is_ours = True
        reading.answers[HostCopy] = HostCopy(values.shape, values.astype(np.int64).tobytes())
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
