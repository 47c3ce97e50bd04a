"""Reads masks and boundaries from the card once for all layers, and again wherever a write cannot be ruled out.

What was read is kept on the tensor's storage, so a fresh view finds it and it is freed with the tensor. It is reused
while the version counter stands still and `uncounted_writes` are ruled out. That is never so for an inference tensor,
which has no counter.

A caller that knows the model's present forward pass names it with any object. Each pass then reads once, whatever the
tensor: a model does not refill its own inputs.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from npu_compat.attention import uncounted_writes
from npu_compat.attention.key_ranges import Array
from npu_compat.torch_internals import capture, torch_private

_Answer = TypeVar("_Answer")
_INTEGERS = (torch.int32, torch.int64)
_VIEWS_KEPT = 16
_epoch = object()


class HostCopy(NamedTuple):
    """A tensor's values as int64. It is hashed by value, so it can be the key of a cache."""

    shape: tuple[int, ...]
    data: bytes

    @property
    def values(self) -> Array:
        return np.frombuffer(self.data, np.int64).reshape(self.shape)


class _Record(NamedTuple):
    base: Callable[[], Tensor | None]  # Two aliases of one storage may each count their own versions.
    version: int | None
    epoch: object  # None for a tensor of ours that nobody refills.
    forward_pass: Callable[[], object] | None
    is_counted: bool
    answers: dict[Hashable, Any]


def new_pass() -> None:
    """Ends the reuse of everything that has been read."""
    global _epoch
    _epoch = object()


def _answers(tensor: Tensor, forward_pass: object, is_ours: bool = False) -> dict[Hashable, Any]:
    """What is known to hold for the tensor's present values. The caller may add to it."""
    if not tensor.is_cpu and capture.is_capturing():
        raise RuntimeError(
            "attention needs the values of a mask or of boundaries on the card, which cannot be read during graph "
            "capture. Keep this call outside the graph."
        )
    if type(tensor) is not Tensor or not torch_private.has_storage(tensor):
        return {}
    records = uncounted_writes.records(tensor)
    view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    record, base, version = records.get(view), torch_private.view_base(tensor), torch_private.write_count(tensor)
    is_counted = forward_pass is None and uncounted_writes.are_ruled_out(tensor)
    if record is not None and record.version == version and (version is None or record.base() is base):
        is_same_pass = forward_pass is not None and record.forward_pass and record.forward_pass() is forward_pass
        if record.epoch is None or (record.epoch is _epoch and (is_same_pass or (is_counted and record.is_counted))):
            return record.answers
    if len(records) >= _VIEWS_KEPT:
        records.clear()
    this_pass = None if forward_pass is None else weakref.ref(forward_pass)
    record = records[view] = _Record(weakref.ref(base), version, None if is_ours else _epoch, this_pass, is_counted, {})
    return record.answers


def once(tensor: Tensor, work_out: Callable[..., _Answer], *args: Hashable, forward_pass: object = None) -> _Answer:
    """`work_out(tensor, *args)`. The answer must not hold on to the tensor, or neither would ever be freed."""
    answers, key = _answers(tensor, forward_pass), (work_out, *args)
    if key not in answers:
        answers[key] = work_out(tensor, *args)
    return answers[key]


def read(tensors: Sequence[Tensor | None], forward_pass: object = None) -> list[HostCopy | None]:
    """A copy of each tensor, for one wait on each device. A float tensor is taken for a mask of zeros and ones."""
    distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}
    answers = {key: _answers(tensor, forward_pass) for key, tensor in distinct.items()}
    missing = [tensor for key, tensor in distinct.items() if HostCopy not in answers[key]]
    for device in {tensor.device for tensor in missing}:
        group = [tensor for tensor in missing if tensor.device == device]
        joined = torch.cat([(t != 0 if t.is_floating_point() else t).reshape(-1).long() for t in group]).cpu()
        for tensor, part in zip(group, joined.split([tensor.numel() for tensor in group]), strict=True):
            answers[id(tensor)][HostCopy] = HostCopy(tuple(tensor.shape), part.numpy().tobytes())
    return [None if tensor is None else answers[id(tensor)][HostCopy] for tensor in tensors]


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
