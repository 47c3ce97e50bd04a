"""Reads masks and boundaries from the card once for all layers, and again wherever a write cannot be ruled out.

What was read is kept on the tensor's storage, so a fresh view finds it and it is freed with the tensor. It is reused
while the tensor's version counter stands still, with two exceptions:

- Some writes count no version. A storage that has been exposed to them is marked, and read in every call.
- An inference tensor has no version counter, so it is read in every call too.

A caller that names its layer is spared those reads within one forward pass. A pass ends at `new_pass`, or when a layer
asks for the second time.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from npu_compat.ascend import torch_private
from npu_compat.attention.key_ranges import Array
from npu_compat.core.edits import Edits

_Answer = TypeVar("_Answer")
_INTEGERS = (torch.int32, torch.int64)
_RECORDS, _UNCOUNTED = "_npu_compat_host_copies", "_npu_compat_has_uncounted_writes"  # Attributes of a storage.
_VIEWS_KEPT = 16
_current_pass = object()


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
    forward_pass: object  # None for a tensor of ours that nobody refills.
    layers: set[int]
    answers: dict[Hashable, Any]


def new_pass() -> None:
    """Ends the reuse of everything that has been read."""
    global _current_pass
    _current_pass = object()


def _answers(tensor: Tensor, layer: object, is_ours: bool = False) -> dict[Hashable, Any]:
    """What is known to hold for the tensor's present values. The caller may add to it."""
    if type(tensor) is not Tensor or not torch_private.has_storage(tensor):
        return {}
    attributes, version = vars(tensor.untyped_storage()), torch_private.write_count(tensor)
    records = attributes.setdefault(_RECORDS, {})
    view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    record, base = records.pop(view, None), torch_private.view_base(tensor)
    # NumPy may share a CPU tensor's memory.
    is_counted = version is not None and _UNCOUNTED not in attributes and not tensor.is_cpu and _is_watching()
    is_valid = record is not None and record.version == version and (version is None or record.base() is base)
    if is_valid and record.forward_pass is not None:
        is_valid = record.forward_pass is _current_pass and (
            is_counted if layer is None else id(layer) not in record.layers
        )
    if not is_valid:
        record = _Record(weakref.ref(base), version, None if is_ours else _current_pass, set(), {})
    record.layers.add(id(layer))
    if len(records) >= _VIEWS_KEPT:
        records.clear()
    records[view] = record
    return record.answers


def once(tensor: Tensor, work_out: Callable[..., _Answer], *args: Hashable, layer: object = None) -> _Answer:
    """`work_out(tensor, *args)`. The answer must not hold on to the tensor, or neither would ever be freed."""
    answers, key = _answers(tensor, layer), (work_out, *args)
    if key not in answers:
        answers[key] = work_out(tensor, *args)
    return answers[key]


def read(tensors: Sequence[Tensor | None], layer: object = None) -> list[HostCopy | None]:
    """A copy of each tensor, for one wait on each device. A float tensor is taken for a mask of zeros and ones."""
    distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}
    answers = {key: _answers(tensor, layer) for key, tensor in distinct.items()}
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


def _is_watching() -> bool:
    return isinstance(vars(Tensor).get("data"), _WatchedData)


def _distrust(tensor: object) -> None:
    if type(tensor) is Tensor and torch_private.has_storage(tensor):
        vars(tensor.untyped_storage()).update({_UNCOUNTED: True, _RECORDS: {}})


class _WatchedData:
    """``Tensor.data``, which makes an alias with a version counter of its own."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:  # __torch_function__ handlers compare with torch's own descriptor.
            return self._original
        _distrust(tensor)
        return self._original.__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        self._original.__set__(tensor, value)
        _distrust(tensor)


def _forgetting(original: Callable[..., Any]) -> Callable[..., Any]:
    """A collective that receives into a tensor counts no version."""

    def receive(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if getattr(tensor, "dtype", None) in _INTEGERS:
            new_pass()
        return original(tensor, *args, **kwargs)

    return receive


def watch_uncounted_writes(edits: Edits) -> None:
    for name in ("broadcast", "recv"):
        edits.wrap(torch.distributed, name, _forgetting)
    edits.set(Tensor, "data", _WatchedData(Tensor.data))
    edits.on_undo(new_pass)
