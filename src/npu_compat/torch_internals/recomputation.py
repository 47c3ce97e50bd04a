"""Finds the forward pass that activation checkpointing is recomputing, whichever library does the checkpointing.

Autograd numbers its nodes in the order in which a thread makes them. A recomputation runs inside a node's backward,
so that node's number tells which forward pass made it.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_C: Any = torch._C


class Record:
    """What one forward pass leaves for its recomputation. It lives as long as the graph of the pass's output."""

    def __init__(self, nodes: range, value: Any) -> None:
        self.nodes, self.value = nodes, value


_records: weakref.WeakSet[Record] = weakref.WeakSet()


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
