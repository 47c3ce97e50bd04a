"""Sees the two kinds of write that count no version, on CUDA either: collectives, and writes through ``Tensor.data``.

They matter within one forward pass, as when ring attention receives each block's mask into the same buffer.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, registry, torch_private

_C: Any = torch._C
_Observer = Callable[[Tensor], None]
_waiting: list[tuple[Edits, _Observer]] = []
_lock = threading.Lock()


def prepare(edits: Edits, observer: _Observer) -> None:
    """From `start_watching` on, `observer` is given each tensor that may be written without a new version."""
    _waiting.append((edits, observer))
    edits.on_undo(_waiting.clear)


def start_watching() -> None:
    """This waits for the first read, so that a program which passes no mask or boundaries pays nothing."""
    with _lock:
        if not _waiting:
            return
        edits, observer = _waiting.pop()
        if torch.distributed.is_available():
            _watch_collectives(edits, observer)
        edits.set(torch.nn.Parameter, "data", Tensor.data)  # Optimizers use a parameter's all the time.
        edits.set(Tensor, "data", _WatchedData(Tensor.data, observer))
        # torch refuses to swap a tensor to which the observer still holds a weak reference.
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/__init__.py#L44
        edits.wrap(torch.utils, "swap_tensors", functools.partial(_reporting_first, observer))


def are_watched() -> bool:
    return isinstance(vars(Tensor).get("data"), _WatchedData)


def _report(observer: _Observer, *values: object) -> None:
    for value in values:
        if type(value) is Tensor and torch_private.has_storage(value):
            observer(value)


def _reporting_first(observer: _Observer, original: Callable[..., Any]) -> Callable[..., Any]:
    def writer(*args: Any, **kwargs: Any) -> Any:
        _report(observer, *torch_private.tree_leaves((args, kwargs)))
        return original(*args, **kwargs)

    return writer


class _WatchedData:
    def __init__(self, original: Any, observer: _Observer) -> None:
        self._original, self._observer = original, observer

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:  # __torch_function__ handlers compare with torch's own descriptor.
            return self._original
        _report(self._observer, tensor)
        return self._original.__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        self._original.__set__(tensor, value)
        _report(self._observer, tensor)


def _watch_collectives(edits: Edits, observer: _Observer) -> None:
    import torch_npu

    def kernel(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _report(observer, *torch_private.tree_leaves(args[0]))
        return proceed(*args, **kwargs)

    for name in _C._dispatch_get_all_op_names():
        # Each operator that receives ends in an underscore and writes to its first argument (c10d/Ops.cpp).
        if name.startswith("c10d::") and name.endswith("_"):
            registry.wrap_key(edits, dispatcher.find(name), registry.BACKEND_SELECT, kernel)
    # torch_npu's batch_isend_irecv and its uneven collectives call the group directly, past the dispatcher.
    # https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/distributed/distributed_c10d.py#L156
    group = torch_npu._C._distributed_c10d.ProcessGroupHCCL
    for name in dir(group):
        if name != "send" and "torch.Tensor" in (getattr(group, name).__doc__ or ""):
            edits.wrap(group, name, functools.partial(_reporting_first, observer))
