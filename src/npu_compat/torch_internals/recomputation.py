"""Finds the forward pass that activation checkpointing is recomputing, whichever library does the checkpointing.

Autograd numbers its nodes in the order in which a thread makes them. A recomputation runs inside a node's backward,
so that node's number tells which forward pass made it.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_C: Any = torch._C
_MOST_CALLS = 64


class Record:
    """What one forward pass leaves for its recomputation. It lives as long as the graph of the pass's output."""

    def __init__(self, nodes: range, value: Any) -> None:
        self.nodes, self.value = nodes, value


_records: weakref.WeakSet[Record] = weakref.WeakSet()
# For each subject that was lately watched, its calls: the number of the next node, and whether it was watched then.
_watched: weakref.WeakKeyDictionary[Any, collections.deque[tuple[int, bool]]] = weakref.WeakKeyDictionary()


def next_node() -> int:
    return int(_C._autograd._get_sequence_nr())


def keep(first_node: int, output: object, value: Any) -> None:
    """Call this at the end of a pass, with `next_node()` from its start. `value` must not refer to the model."""
    record = Record(range(first_node, next_node()), value)
    for tensor in tree_leaves(output):
        if type(tensor) is torch.Tensor and tensor.grad_fn is not None:
            tensor.grad_fn.metadata[record] = None  # type: ignore[index]
            _records.add(record)


def find() -> Record | None:
    """None outside backward, and where passes of several threads have the running node's number."""
    node = _C._current_autograd_node()
    found = [] if node is None else [record for record in list(_records) if node._sequence_nr() in record.nodes]
    return found[0] if len(found) == 1 else None


def is_or_was_watched(subject: object, is_watched: bool) -> bool:
    """Whether a hook or mode watches this call of `subject`, or watched the call that is being recomputed.

    Programs often remove such a watcher before backward. The recomputation must then stay unfused, as the forward pass
    was, since checkpointing needs both to save the same tensors.
    """
    if not torch.is_grad_enabled() or not isinstance(subject, Hashable):
        return is_watched
    if not is_watched and subject not in _watched:
        return False
    node = _C._current_autograd_node()
    if node is not None:
        return is_watched or _was_watched(list(_watched.get(subject, ())), node._sequence_nr())
    calls = _watched.setdefault(subject, collections.deque(maxlen=_MOST_CALLS))
    calls.append((next_node(), is_watched))
    if not is_watched and not any(was_watched for _, was_watched in list(calls)):
        _watched.pop(subject, None)
    return is_watched


def _was_watched(calls: list[tuple[int, bool]], node: int) -> bool:
    """A node follows the call that it recomputes, unless the loss does not use that call. So the nearer call counts."""
    at = next((at for at in reversed(range(len(calls))) if calls[at][0] <= node), None)
    if at is None or not calls[at][1]:
        return False
    return min(calls[at : at + 2], key=lambda call: abs(call[0] - node))[1]
