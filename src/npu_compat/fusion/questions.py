"""What a module computes, for the experts' code, which then skips that module and uses its weights directly."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from npu_compat.fusion import codegen, formulas
from npu_compat.fusion.definition import MISS, MOST_VARIANTS
from npu_compat.fusion.graph import Graph
from npu_compat.fusion.proxies import Refusal
from npu_compat.fusion.tracer import Tracer
from npu_compat.torch_internals import capture, modes

_Answer = TypeVar("_Answer")


def _forward(module: Any, x: Tensor) -> Any:
    return (module.forward if hasattr(module, "forward") else module)(x)


class _Question(Generic[_Answer]):
    """Traces a module once, and gives the same answer for each that passes the guards. Its own hooks are not seen."""

    def __init__(self, answer: Callable[[Graph, Any], _Answer | None]) -> None:
        self._answer = answer
        self._known: dict[type, list[Callable[..., Any]]] = collections.defaultdict(list)

    def __call__(self, module: Any, x: Tensor) -> _Answer | None:
        variants = self._known[type(module)]
        for variant in variants:
            if (answer := variant(module, x)) is not MISS:
                return answer
        if len(variants) >= MOST_VARIANTS or (not x.is_cpu and capture.is_capturing()):
            return None
        tracer = Tracer(2)
        try:
            with torch.no_grad(), modes.unobserved():
                tracer.run(_forward, (module, x[:1]))  # type: ignore[arg-type]
            # A condition on a computed shape could be tested only by running the module.
            answer = None if tracer.graph.conditions else self._answer(tracer.graph, module)
        except (Refusal, Exception):
            answer = None
        variants.append(codegen.guarded(tracer.graph, lambda: answer))
        return answer


@_Question
def _is_silu(graph: Graph, activation: Any) -> bool:
    found = formulas.activation_of(graph.result)
    return found is not None and found[0] == "silu" and found[1].variable == graph.parameters[1]


_ANY_TENSOR = torch.zeros(1, device="cpu")


def is_silu(activation: Any) -> bool:
    return bool(_is_silu(activation, _ANY_TENSOR))


@_Question
def swiglu_projections(graph: Graph, module: nn.Module) -> list[str] | None:
    """The names of the children gate, up and down, if each is an nn.Linear in ``down(silu(gate(x)) * up(x))``."""
    calls = [node for node in graph.nodes if node.is_effect]
    if len(calls) != 3 or graph.result is not calls[2]:
        return None
    if any(call.op != "module" or len(call.args) != 2 or call.kwargs for call in calls):
        return None
    match = formulas.match_gated(calls[2].args[1])
    if not match or match.kernel.keywords["activation"] != "silu" or set(match.operands) != set(calls[:2]):  # type: ignore[attr-defined]
        return None
    if any(getattr(call.args[1], "variable", None) != graph.parameters[1] for call in calls[:2]):
        return None
    names: dict[nn.Module, str] = {child: name for name, child in module.named_children() if type(child) is nn.Linear}
    parts = [graph.modules[call] for call in (*match.operands, calls[2])]
    return [names[part] for part in parts] if len(names.keys() & parts) == 3 else None
