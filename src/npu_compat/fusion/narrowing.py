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


def narrowed(graph: Graph, node: Node, before: Node) -> Node:
    """The same values in float32, if the node only moves the values of a tensor that was widened to float64."""
    if node.dtype is not torch.float64:
        return node
    if node.op == "cast" and node.args[0].dtype in DTYPES:
        args = (node.args[0], torch.float32)
    elif node.op in allowed.MOVES and node.args and isinstance(node.args[0], Node):
        source = narrowed(graph, node.args[0], before)
        if source is node.args[0]:
            return node
        args = (source, *node.args[1:])
    else:
        return node
    twin = dataclasses.replace(node, variable=graph.new_variable("v"), args=args, dtype=torch.float32)
    graph.nodes.insert(graph.nodes.index(before), twin)
    return twin
