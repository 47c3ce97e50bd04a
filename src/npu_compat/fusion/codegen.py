"""Writes a traced graph as Python. The variant for Llama's norm is, in short:

def variant(function, arguments):
    a0, a1 = arguments
    if not (type(a1) is Tensor and a1.dtype is bfloat16 and a1.dim() == 3): return False
    r1 = a0.variance_epsilon
    if not (r1 == 1e-6): return False
    r2 = a0.weight
    ...
    v3 = normalize(a1, r2, eps=1e-6, dtype=bfloat16)
    if v3 is None: return None
    return (v3,)
"""

from __future__ import annotations

import itertools
import linecache
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from npu_compat.fusion.graph import Graph, Node, nodes_in

_serial_numbers = itertools.count(1)


def function_of(graph: Graph, operands: Sequence[Node], steps: Sequence[Node], result: Any) -> Callable[..., Any]:
    """The steps as a function of the operands, with no guards. It returns None if a fused operator declines."""
    # An operand may be given twice, as in silu(x) * x.
    names = [each.variable if each not in operands[:at] else f"again{at}" for at, each in enumerate(operands)]
    return _define(graph, "formula", names, [*_body(graph, steps, result, {}), f"return {_text(graph, result)}"])


def variant_of(graph: Graph, steps: Sequence[Node], last_line: str) -> Callable[..., Any]:
    body = [*_body(graph, steps, graph.result, graph.conditions), last_line, f"return ({_text(graph, graph.result)},)"]
    return _define(graph, "variant", ["function", "arguments"], [*_guards(graph), *body])


def guarded(graph: Graph, result: str) -> Callable[..., Any]:
    """A variant that tests the guards, and then returns the expression `result` instead of running the graph."""
    return _define(graph, "guarded", ["function", "arguments"], [*_guards(graph), f"return {result}"])


def _guards(graph: Graph) -> list[str]:
    """The guards fail if an attribute or a closure variable has been deleted. They launch nothing."""
    lines = [f"[{', '.join(graph.parameters)}] = arguments", *graph.guards]
    return ["try:", *(f"    {line}" for line in lines), "except (AttributeError, ValueError): return False"]


def _define(graph: Graph, name: str, parameters: Sequence[str], lines: Sequence[str]) -> Callable[..., Any]:
    source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]) + "\n"
    filename = f"<npu_compat fusion {next(_serial_numbers)}>"
    space = {**graph.objects, "__name__": __name__}
    exec(compile(source, filename, "exec"), space)
    function = space.pop(name)
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # For tracebacks.
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


def _body(graph: Graph, steps: Sequence[Node], result: Any, conditions: dict[Node, dict[str, None]]) -> list[str]:
    last_use = {operand: step for step in steps for operand in step.operands}
    temporaries = set(steps) - set(nodes_in(result))
    lines = []
    for step in steps:
        lines.append(f"{step.variable} = {_call(graph, step)}")
        if step.op == "fused":
            lines.append(f"if {step.variable} is None: return None")
        lines += [f"if not ({condition}): return False" for condition in conditions.get(step, ())]
        # A temporary is freed at once, as it is in a nested expression.
        for operand in dict.fromkeys(step.operands):
            if operand in temporaries and last_use[operand] is step:
                lines.append(f"del {operand.variable}")
    return lines


def _call(graph: Graph, node: Node) -> str:
    args = [_text(graph, each) for each in node.args]
    callee = graph.name_of(node.function) if node.function else f"{args.pop(0)}.{node.method}"
    keywords = [f"{key}={_text(graph, each)}" for key, each in node.kwargs.items()]
    return f"{callee}({', '.join([*args, *keywords])})"


def _text(graph: Graph, value: Any) -> str:
    if isinstance(value, Node):
        return value.variable
    if type(value) in (tuple, list):
        items = "".join(f"{_text(graph, each)}, " for each in value)
        return f"({items})" if type(value) is tuple else f"[{items}]"
    if type(value) is dict:
        return "{" + ", ".join(f"{_text(graph, key)}: {_text(graph, each)}" for key, each in value.items()) + "}"
    if type(value) is slice:
        return f"slice{_text(graph, (value.start, value.stop, value.step))}"
    return graph.name_of(value)
