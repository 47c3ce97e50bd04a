"""Writes a traced graph as Python. For Llama's norm, in short:

def variant(a0, a1):
    if not (type(a1) is Tensor and a1.dtype is bfloat16 and a1.dim() == 3): return MISS
    r0 = getattr(a0, "variance_epsilon")
    if not (r0 == 1e-6): return MISS
    r1 = getattr(a0, "weight")
    ...
    return fusion(a1, r1)
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from npu_compat.fusion.definition import MISS
from npu_compat.fusion.graph import Graph, Node, nodes_in


def needed(graph: Graph, results: Iterable[Node], given: Collection[Node] = ()) -> list[Node]:
    """The nodes that must be computed for `results`, in the order of the trace."""
    live = set(results)
    for node in reversed(graph.nodes):
        if node in live and node not in given:
            live.update(node.operands)
    return [node for node in graph.nodes if node in live and node not in given]


def function_of(graph: Graph, operands: Sequence[Node], steps: Sequence[Node]) -> Callable[..., Any]:
    """The steps as a function of the operands. It returns the last."""
    # An operand may be given twice, as in silu(x) * x.
    names = [each.variable if each not in operands[:at] else f"again{at}" for at, each in enumerate(operands)]
    return _define(graph, "original", names, _body(graph, steps, steps[-1], conditions={}))


def variant_of(graph: Graph, steps: Sequence[Node]) -> Callable[..., Any]:
    body = _body(graph, steps, graph.result, graph.conditions)
    return _define(graph, "variant", graph.parameters, [*graph.guards, *body])


def guarded(graph: Graph, action: Callable[[], Any]) -> Callable[..., Any]:
    """A variant that tests the guards, and then returns what `action` gives instead of running the graph."""
    return _define(graph, "guarded", graph.parameters, [*graph.guards, f"return {graph.name_of(action)}()"])


def _define(graph: Graph, name: str, parameters: Sequence[str], lines: Sequence[str]) -> Callable[..., Any]:
    source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines])
    space = {**graph.objects, "MISS": MISS, "__name__": __name__}
    exec(compile(source, "<npu_compat fusion>", "exec"), space)
    return space[name]


def _body(graph: Graph, steps: Sequence[Node], result: Any, conditions: dict[Node, dict[str, None]]) -> list[str]:
    last_use = {operand: step for step in steps for operand in step.operands}
    freed = set(steps) - set(nodes_in(result))
    lines = []
    for step in steps:
        lines.append(f"{step.variable} = {_call(graph, step)}")
        lines += [f"if not ({condition}): return MISS" for condition in conditions.get(step, ())]
        # A temporary is freed at once, as it is in a nested expression.
        lines += [
            f"del {each.variable}" for each in dict.fromkeys(step.operands) if each in freed and last_use[each] is step
        ]
    return [*lines, f"return {_text(graph, result)}"]


def _call(graph: Graph, node: Node) -> str:
    args = [_text(graph, each) for each in node.args]
    if node.function:
        callee = graph.name_of(node.function)
    else:
        callee = args.pop(0) + ("" if node.method == "__call__" else f".{node.method}")
    return f"{callee}({', '.join([*args, *(f'{key}={_text(graph, each)}' for key, each in node.kwargs.items())])})"


def _text(graph: Graph, value: Any) -> str:
    if isinstance(value, Node):
        return value.variable
    if type(value) in (tuple, list):
        items = "".join(f"{_text(graph, each)}, " for each in value)
        return f"({items})" if type(value) is tuple else f"[{items}]"
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {_text(graph, each)}" for key, each in value.items()) + "}"
    if type(value) is slice:
        return f"slice{_text(graph, (value.start, value.stop, value.step))}"
    return graph.name_of(value)
