"""From a definition and one call's arguments to the variant that serves all calls like it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from npu_compat.ascend import capture, chips, modes
from npu_compat.kernels.checked import Fusion, record_unfused
from npu_compat.patches.fusion import codegen, formulas
from npu_compat.patches.fusion.definition import ENABLED, Definition
from npu_compat.patches.fusion.graph import Graph, Node, nodes_in
from npu_compat.patches.fusion.proxies import Refusal
from npu_compat.patches.fusion.tracer import Tracer


def can_trace_now() -> bool:
    """A trace runs operators on the card, and a graph under capture would record them."""
    return not capture.is_capturing()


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
    return codegen.refusal_of(graph, functools.partial(record_unfused, definition.name, definition.kind, why))


def _fused_steps(graph: Graph, name: str) -> list[Node]:
    """Replaces each formula by its fusion, largest first, and returns the nodes that are still needed."""
    live = {*nodes_in(graph.result), *(node for node in graph.nodes if node.is_effect)}
    fusions: dict[Node, tuple[Fusion, tuple[Node, ...]]] = {}
    for node in reversed(graph.nodes):
        if node in live:
            if found := _fusion_at(graph, node, name):
                fusions[node] = found
            live.update(found[1] if found else node.operands)
    if not fusions:
        raise Refusal("it computes no formula that has a fused operator")
    for node, (fusion, operands) in fusions.items():
        node.function, node.args, node.kwargs = fusion, operands, {}
    # A size that the code read may have steered it, so its condition stays unless the node is only a view.
    steps = codegen.needed(
        graph, live | {node for node in graph.conditions if node.op not in ("chunk", "split", "unbind")}
    )
    first_effect = next((at for at, node in enumerate(steps) if node.is_effect), len(steps))
    if any(node in graph.conditions for node in steps[first_effect:]):
        raise Refusal("it depends on a shape that is known only after a submodule has run")
    return steps


def _fusion_at(graph: Graph, root: Node, name: str) -> tuple[Fusion, tuple[Node, ...]] | None:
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
        return Fusion(name, kind, match.kernel, codegen.function_of(graph, match.operands, steps)), match.operands
    return None


def _graph_of_call(module: Any, x: Tensor) -> Graph | None:
    tracer = Tracer(2)
    try:
        with torch.no_grad(), modes.unobserved():
            tracer.run(lambda module, x: (module.forward if hasattr(module, "forward") else module)(x), (module, x))  # type: ignore[arg-type]
    except (Refusal, Exception):
        return None
    return tracer.graph


def is_silu(activation: Any) -> bool:
    """Whether this module or function computes SiLU. A module's hooks are not looked at."""
    graph = _graph_of_call(activation, torch.zeros(1, device="cpu"))
    found = formulas.activation_of(graph.result) if graph else None
    return found is not None and found[0] == "silu" and found[1].op == "input"


def gated_mlp(module: nn.Module, x: Tensor) -> tuple[nn.Module, nn.Module, nn.Module] | None:
    """The children gate, up and down, if the module's forward is just ``down(silu(gate(x)) * up(x))``."""
    graph = _graph_of_call(module, x)
    calls = [node for node in graph.nodes if node.is_effect] if graph else []
    if not graph or len(calls) != 3 or graph.result is not calls[2]:
        return None
    if any(call.op != "module" or len(call.args) != 2 or call.kwargs for call in calls):
        return None
    match = formulas.match_gated(calls[2].args[1])
    if not match or match.kernel.keywords["activation"] != "silu" or set(match.operands) != set(calls[:2]):  # type: ignore[attr-defined]
        return None
    if any(getattr(call.args[1], "variable", None) != graph.parameters[1] for call in calls[:2]):
        return None
    gate, up, down = (graph.modules[call] for call in (*match.operands, calls[2]))
    return gate, up, down
