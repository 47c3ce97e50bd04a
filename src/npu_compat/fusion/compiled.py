"""Fuses the same formulas in a graph of dynamo's, which has traced a model's original code.

Inductor fuses by itself. Our back end for CUDA graphs only replays, so it would replay every small operator.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor

from npu_compat.ascend import chips
from npu_compat.attention import opaque
from npu_compat.fusion import allowed, codegen, formulas
from npu_compat.fusion.graph import Graph, Node
from npu_compat.kernels.checked import Fusion

_ARITHMETIC = {getattr(operator, name): name for name in ("add", "sub", "mul", "truediv", "pow", "neg", "getitem")}


def fuse(module: fx.GraphModule) -> None:
    graph, sources = _translated(module.graph)
    # An operator that we do not know, such as the graph's output, counts as a result.
    matches = formulas.matches_in(graph, (node for node in graph.nodes if node.op == "unknown"))
    replaced: dict[fx.Node, fx.Node] = {}
    for root, match in reversed(matches.items()):
        operands = (*match.operands, *match.tables)
        steps = graph.needed([root], given=operands)
        is_closed = {operand for step in steps for operand in step.operands} <= {*steps, *operands}
        # Such an operator may also write to an operand, through any view of it.
        between = graph.nodes[graph.nodes.index(steps[0]) : graph.nodes.index(root)]
        if not is_closed or any(node.op == "unknown" for node in between):
            continue
        original = codegen.function_of(graph, operands, steps, root)
        fusion = Fusion(f"{match.kind} in compiled code", match.kind, match.compute, original)
        given = tuple(replaced.get(sources[each], sources[each]) for each in operands)
        with module.graph.inserting_before(sources[root]):
            fused = module.graph.call_function(_call_of(fusion, _example(sources[root])), given)
        fused.meta.update(sources[root].meta)
        sources[root].replace_all_uses_with(fused)
        replaced[sources[root]] = fused
    module.recompile()  # AOTAutograd drops the operators that nothing uses any more.


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _name(node: fx.Node) -> str:
    if node.op in ("placeholder", "get_attr"):
        return "input"
    name = (
        node.target if node.op == "call_method" else _ARITHMETIC.get(node.target) or allowed.operator_name(node.target)
    )
    if name not in (*allowed.OPERATORS, *_ARITHMETIC.values()) or allowed.writes(name, node.args, node.kwargs):
        return "unknown"
    return allowed.SYNONYMS.get(str(name), str(name))


def _translated(theirs: fx.Graph) -> tuple[Graph, dict[Node, fx.Node]]:
    """The graph in the form that the formulas are matched on, and the origin of each node."""
    graph, ours, sources = Graph(0), dict[fx.Node, Node](), dict[Node, fx.Node]()
    for source in theirs.nodes:
        args, kwargs = _with_nodes(source.args, ours), _with_nodes(source.kwargs, ours)
        op = _name(source)
        node = Node(graph.new_variable("v"), op, args, kwargs)
        node.function, node.method = (None, source.target) if source.op == "call_method" else (source.target, "")
        example = _example(source)
        if isinstance(example, Tensor):
            node.dtype, node.is_on_card = (
                example.dtype,
                type(example) is FakeTensor and chips.is_on_fusing_card(example),
            )
            if not example.dim() or type(example.shape[-1]) is int:
                # Sizes that vary are compared by name, since comparing them as numbers would add guards.
                node.shape = tuple(size if type(size) is int else str(size) for size in example.shape)  # type: ignore[misc]
            if op in allowed.CASTS and _only_changes_dtype(source):
                if node.dtype == node.args[0].dtype:
                    ours[source] = node.args[0]
                    continue
                node.become_cast()
        ours[source], sources[node] = node, source
        if op != "input":
            graph.nodes.append(node)
    return graph, sources


def _only_changes_dtype(cast: fx.Node) -> bool:
    source, *options = (*cast.args, *cast.kwargs.values())
    is_plain = cast.target == "type_as" or all(isinstance(each, torch.dtype) for each in options)
    return is_plain and _example(source).device == _example(cast).device  # type: ignore[arg-type]


def _with_nodes(value: Any, ours: dict[fx.Node, Node]) -> Any:
    """The arguments with our nodes, in plain containers. FX has list and dict types of its own."""
    if isinstance(value, fx.Node):
        return ours[value]
    if isinstance(value, dict):
        return {key: _with_nodes(each, ours) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(*_with_nodes((value.start, value.stop, value.step), ours))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_with_nodes(each, ours) for each in value)
    return value


def _call_of(fusion: Fusion, example: Tensor) -> Callable[..., Tensor]:
    """One operator that the compiler does not look into, so that the first real call is checked as in eager code."""
    # That operator's result is contiguous, and later views rely on the layout that dynamo saw.
    order = example.dim_order()
    back = sorted(range(len(order)), key=order.__getitem__)

    def compute(*operands: Tensor) -> Tensor:
        return fusion(*operands).permute(order)

    def describe(*operands: Tensor) -> tuple[Tensor, bool]:
        result = fusion.original(*operands).permute(order)
        return result.new_empty(result.shape), False

    def fused(*operands: Tensor) -> Any:
        return opaque.call(compute, describe, operands, {}).permute(back)

    return fused
