"""Says whether a tensor may have been written without a change of its version counter.

Such a write comes from a collective or another of the `silent_writers`, or through a second tensor on the same memory.
One that is alive shows in the storage's use count. ``Tensor.data`` makes one that may be gone again, so it is watched.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import silent_writers, torch_private

_RECORDS, _EXPORTED = "_npu_compat_host_copies", "_npu_compat_is_exported"  # Attributes of a storage.
_in_flight: collections.deque[tuple[object, Callable[[], bool]]] = collections.deque(maxlen=8)
_edits: Edits | None = None  # Of the patch, while it is on.
_lock = threading.Lock()


def records(tensor: Tensor) -> dict[Any, Any]:
    """A place on the tensor's storage for what is known of its values. It is emptied at each write that is seen."""
    if _edits is not None and not tensor.is_cpu and not _is_watching():
        _start_watching(_edits)
    return vars(tensor.untyped_storage()).setdefault(_RECORDS, {})


def are_ruled_out(tensor: Tensor) -> bool:
    """Whether the version counter and `records` show every write. NumPy may share a CPU tensor's memory."""
    if tensor.is_cpu or tensor.is_inference() or not _is_watching():
        return False
    storage = tensor.untyped_storage()
    for entry in tuple(_in_flight):
        if entry[0] is storage:
            if not entry[1]():
                return False
            with contextlib.suppress(ValueError):  # Another thread may have removed it.
                _in_flight.remove(entry)
    return _EXPORTED not in vars(storage) and not torch_private.has_other_aliases(tensor)


def _forget(tensor: object) -> bool:
    """Returns whether the tensor's storage has ever been read."""
    if not isinstance(tensor, Tensor) or type(tensor) is not Tensor or not torch_private.has_storage(tensor):
        return False
    if (known := vars(tensor.untyped_storage()).get(_RECORDS)) is not None:
        known.clear()
    return known is not None


def _after_a_write(written: list[Any], is_done: Callable[[], bool]) -> None:
    _in_flight.extend((tensor.untyped_storage(), is_done) for tensor in written if _forget(tensor))


class _WatchedData:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:  # __torch_function__ handlers compare with torch's own descriptor.
            return self._original
        _forget(tensor)
        return self._original.__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        self._original.__set__(tensor, value)
        _forget(tensor)


def _is_watching() -> bool:
    return isinstance(vars(Tensor).get("data"), _WatchedData)


def _marking(export: Callable[..., Any]) -> Callable[..., Any]:
    def __dlpack__(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The receiver's tensor has a storage of its own, so the use count does not show it."""
        capsule = export(self, *args, **kwargs)
        if torch_private.has_storage(self):
            setattr(self.untyped_storage(), _EXPORTED, True)
        return capsule

    return __dlpack__


def _start_watching(edits: Edits) -> None:
    with _lock:
        if not _is_watching():
            if torch.distributed.is_available():
                silent_writers.observe_collectives(edits, _after_a_write)
            silent_writers.observe_foreach_copy(edits, _after_a_write)
            edits.set(torch.nn.Parameter, "data", Tensor.data)  # Optimizers use it all the time, and it is never kept.
            edits.set(Tensor, "data", _WatchedData(Tensor.data))


def watch(edits: Edits) -> None:
    """The watching starts with the first read, so a program that never passes a mask pays nothing for it."""
    edits.wrap(Tensor, "__dlpack__", _marking)
    edits.set_item(globals(), "_edits", edits)
    edits.on_undo(_in_flight.clear)
