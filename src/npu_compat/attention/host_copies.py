"""Reads small integer tensors from the card, once for all the layers that are given the same one."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.ascend import torch_private
from npu_compat.core.edits import Edits

_INTEGERS = (torch.int32, torch.int64)
_KEPT = 16
_UNCOUNTED = "_npu_compat_has_uncounted_writes"


class _Copy(NamedTuple):
    tensor: Callable[[], Tensor | None]
    state: tuple[object, ...]
    values: tuple[int, ...]


_copies: dict[int, _Copy] = {}
_lock = threading.Lock()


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
    if not _every_write_is_counted(tensor):
        return tuple(tensor.cpu().flatten().tolist())
    state = (torch_private.write_count(tensor), tensor.data_ptr(), tensor.shape, tensor.stride())
    with _lock:
        copy = _copies.pop(id(tensor), None)
    if copy is None or copy.tensor() is not tensor or copy.state != state:
        copy = _Copy(weakref.ref(tensor), state, tuple(tensor.cpu().flatten().tolist()))
    with _lock:
        _copies[id(tensor)] = copy
        if len(_copies) > _KEPT:
            del _copies[next(iter(_copies))]
    return copy.values


def _every_write_is_counted(tensor: Tensor) -> bool:
    """Whether the version counter can be trusted. NumPy may share a CPU tensor, which is cheap to read anyway."""
    return (
        isinstance(vars(Tensor).get("data"), _WatchedData)
        and type(tensor) is Tensor
        and tensor.device.type != "cpu"
        and not tensor.is_inference()
        and not hasattr(tensor.untyped_storage(), _UNCOUNTED)
    )


def _distrust(tensor: object) -> None:
    if type(tensor) is Tensor and tensor.dtype in _INTEGERS and torch_private.has_storage(tensor):
        setattr(tensor.untyped_storage(), _UNCOUNTED, True)


class _WatchedData:
    """``Tensor.data``, which makes an alias with a version counter of its own."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:  # __torch_function__ handlers compare with torch's own descriptor.
            return self._original
        if type(tensor) is Tensor:
            _distrust(tensor)
        return self._original.__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        self._original.__set__(tensor, value)
        _distrust(tensor)


def _forgetting(original: Callable[..., Any]) -> Callable[..., Any]:
    """A collective that receives into a tensor counts no version."""

    def receive(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if getattr(tensor, "dtype", None) in _INTEGERS:
            with _lock:
                _copies.clear()
        return original(tensor, *args, **kwargs)

    return receive


def watch_uncounted_writes(edits: Edits) -> None:
    for name in ("broadcast", "recv"):
        if hasattr(torch.distributed, name):
            edits.wrap(torch.distributed, name, _forgetting)
    edits.set(Tensor, "data", _WatchedData(Tensor.data))
    edits.on_undo(_copies.clear)
