"""Lets a rotation in float64 run in float32, where the function rounds its result to float32 or less anyway.

A card runs float64 and complex128 on its AI CPU. The tables are still computed as the user wrote them, so large
positions keep their precision. Only the finished tables are rounded.
"""

from __future__ import annotations

import dataclasses

import torch

from npu_compat.fusion import allowed
from npu_compat.fusion.graph import Graph, Node, nodes_in
from npu_compat.kernels import DTYPES

_NARROW: dict[object, torch.dtype] = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_READS_ONLY_THE_FORM = ("size", "device", "check")


def ends_narrow(graph: Graph, node: Node) -> bool:
    """Whether the value is only moved about until a cast rounds it to a dtype that the operators have."""
    if node in nodes_in(graph.result):
        return False
    for user in graph.nodes:
        if node in user.operands and user.op not in _READS_ONLY_THE_FORM:
            is_rounded = user.op == "cast" and user.dtype in DTYPES
            if not (is_rounded or (user.op in allowed.MOVES and ends_narrow(graph, user))):
                return False
    return True


class Narrower:
    """Adds a 32-bit twin of a value to the graph. It rounds before the value is moved, so that the moves are narrow."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._twins: dict[Node, Node] = {}

    def table(self, node: Node, before: Node) -> Node:
        """Wan joins its table from three slices, and a card has no ``cat`` for complex128. A mere slice is left."""
        source = node
        while source.op in allowed.MOVES and source.args and isinstance(source.args[0], Node):
            source = source.args[0]
        return self.twin(node, before) if source.op in ("cat", "stack") else node

    def twin(self, node: Node, before: Node) -> Node:
        if not _is_wide(node):
            return node
        if node not in self._twins:
            self._twins[node] = self._new_twin(node, before)
        return self._twins[node]

    def _new_twin(self, node: Node, before: Node) -> Node:
        if node.op in allowed.MOVES and node.args:
            moved = node.args[0]
            moved = self.twin(moved, before) if isinstance(moved, Node) else [self.twin(n, before) for n in moved]
            twin = dataclasses.replace(node, variable=self._graph.new_variable("v"), args=(moved, *node.args[1:]))
            self._graph.nodes.insert(self._graph.nodes.index(before), twin)
        else:
            source = node.args[0] if node.op == "cast" and node.args[0].dtype in DTYPES else node
            twin = self._graph.insert(before, "round", _rounded, source)
        twin.dtype = _NARROW.get(node.dtype)
        return twin


def _is_wide(node: Node) -> bool:
    has_parts = node.op in ("chunk", "split", "unbind") and bool(node.args)
    return _is_wide(node.args[0]) if has_parts else node.dtype in _NARROW


def _rounded(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_complex(torch.view_as_real(tensor.resolve_conj()).float())
    return tensor.float()
