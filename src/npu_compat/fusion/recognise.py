"""From a definition and one call's arguments to the variant that serves all calls like it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from npu_compat.ascend import chips
from npu_compat.fusion import codegen, formulas
from npu_compat.fusion.definition import ENABLED, Definition
from npu_compat.fusion.graph import Graph, Node, nodes_in
from npu_compat.fusion.proxies import Refusal
from npu_compat.fusion.tracer import Tracer
from npu_compat.kernels.checked import Fusion, record_unfused
from npu_compat.torch_internals import modes


def variant(definition: Definition, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """None if this call says nothing about later ones."""
    tracer = Tracer(len(arguments))
    graph = tracer.graph
    # Autocast changes the dtypes that the trace records.
    graph.guard(f"{graph.name_of(torch.is_autocast_enabled)}('npu') is {torch.is_autocast_enabled('npu')}")
    try:
        if not chips.has_fused_operators():
            raise Refusal("this chip has no fused operators")
        with torch.no_grad(), modes.unobserved():
            tracer.run(definition.function, arguments)
        return codegen.variant_of(graph, _fused_steps(graph, definition.name))
    except Refusal as refusal:
        why = str(refusal)
    except RuntimeError:  # An operator rejects this call's shapes, and the original will now say so.
        return None
    except Exception as error:
        why = f"tracing it raised {type(error).__name__}"

    def refuse() -> Any:
        record_unfused(definition.name, definition.kind, why)
        return NotImplemented

    return codegen.guarded(graph, refuse)


class Found(NamedTuple):
    fusion: Fusion
    operands: tuple[Node, ...]
    steps: list[Node]
    """The nodes that the fusion computes in one go."""


def _outcomes(graph: Graph) -> set[Node]:
    return {*nodes_in(graph.result), *(node for node in graph.nodes if node.is_effect)}


def fusions_in(graph: Graph, name_of_kind: Callable[[str], str]) -> dict[Node, Found]:
    """Each formula by its last node. The search runs backwards, so that it takes the largest."""
    live, fusions = _outcomes(graph), {}
    for node in reversed(graph.nodes):
        if node in live:
            if found := _fusion_at(graph, node, name_of_kind):
                fusions[node] = found
            live.update(found.operands if found else node.operands)
    return fusions


def _fused_steps(graph: Graph, name: str) -> list[Node]:
    """Replaces each formula by its fusion, and returns the nodes that are still needed."""
    if not (fusions := fusions_in(graph, lambda kind: name)):
        raise Refusal("it computes no formula that has a fused operator")
    for node, (fusion, operands, _) in fusions.items():
        node.function, node.args, node.kwargs = fusion, operands, {}
    # A size that the code read may have steered it, so its condition stays unless the node is only a view.
    steps = codegen.needed(
        graph, _outcomes(graph) | {node for node in graph.conditions if node.op not in ("chunk", "split", "unbind")}
    )
    first_effect = next((at for at, node in enumerate(steps) if node.is_effect), len(steps))
    if any(node in graph.conditions for node in steps[first_effect:]):
        raise Refusal("it depends on a shape that is known only after a submodule has run")
    return steps


def _fusion_at(graph: Graph, root: Node, name_of_kind: Callable[[str], str]) -> Found | None:
    for kind in ENABLED:
        if (match := formulas.MATCHERS[kind](root)) is None:
            continue
        steps = codegen.needed(graph, [root], given=match.operands)
        known = {*steps, *match.operands}
        if any(step.is_effect or not known.issuperset(step.operands) for step in steps):
            continue
        # The fusion reads its operands where the last step stood. A submodule before that may change one in place.
        between = graph.nodes[graph.nodes.index(steps[0]) : graph.nodes.index(root)]
        read_early = {operand for step in steps[:-1] for operand in step.operands}
        if any(node.is_effect and read_early.intersection(node.operands) for node in between):
            continue
        for operand in match.operands:
            if operand.shape is not None:
                graph.fix_width(operand)
        original = codegen.function_of(graph, match.operands, steps)
        return Found(Fusion(name_of_kind(kind), kind, match.kernel, original), match.operands, steps)
    return None
