"""What a module or function computes, for callers that then skip it and run a fused operator in its place.

An answer means that calling it now would do nothing else: it has no hook, side effect or patched function. Asking runs
no operator and none of the user's side effects, and keeps nothing alive.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from npu_compat.fusion import codegen, formulas
from npu_compat.fusion.allowed import Refusal
from npu_compat.fusion.definition import MOST_VARIANTS, Variant
from npu_compat.fusion.graph import Graph, Node
from npu_compat.fusion.proxies import UNKNOWN, ObjectProxy, ValueProxy, parts_of
from npu_compat.fusion.tracer import Tracer
from npu_compat.kernels.activation import Activation
from npu_compat.torch_internals import trial

_Answer = TypeVar("_Answer")
_MOST_TRACES = 1024


class _BlindTracer(Tracer):
    """Knows nothing about any tensor, so its graph holds for all. It records a call of a child nn.Linear by name."""

    def __init__(self) -> None:
        super().__init__(1)
        self._children: dict[str, str] = {}

    def lift_tensor(self, variable: str, real: Tensor) -> ValueProxy:
        return ValueProxy(self, Node(variable, "input"), UNKNOWN)

    def attribute(self, proxy: ObjectProxy, name: str) -> Any:
        value = super().attribute(proxy, name)
        owner = parts_of(proxy)[2]
        if type(value) is ObjectProxy and owner is self.subject and vars(owner).get("_modules", {}).get(name):
            self._children[parts_of(value)[1]] = name
        return value

    def call_module(self, proxy: ObjectProxy, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _, variable, module = parts_of(proxy)
        if type(module) is nn.Linear and variable in self._children and len(args) == 1 and not kwargs:
            return self.record("child", None, (args[0], self._children[variable]), {})
        return super().call_module(proxy, args, kwargs)

    def run_on(self, subject: Any, keywords: dict[str, Any]) -> None:
        self.subject = subject
        try:
            self.finish(self.lift("a0", subject)(self.lift_tensor("x", UNKNOWN), **keywords))
        finally:
            del self.subject
            self.release()


class Question(Generic[_Answer]):
    """Traces ``subject(x, **keywords)`` once, and gives the same answer for each subject that passes the guards."""

    def __init__(self, answer: Callable[[Graph], _Answer | None], **keywords: Any) -> None:
        self._answer, self._keywords = answer, keywords
        self._variants: tuple[Variant, ...] = ()
        self._traces = 0

    def ask(self, subject: Any) -> _Answer | None:
        for variant in self._variants:
            answer = variant(None, (subject,))
            if answer is not False:
                return answer
        if self._traces >= _MOST_TRACES:
            return None
        self._traces += 1
        tracer = _BlindTracer()
        try:
            tracer.run_on(subject, self._keywords)
            answer = self._answer(tracer.graph)
        except (Refusal, Exception) as error:
            if trial.is_fatal(error):
                raise
            answer = None
        variant = codegen.guarded(tracer.graph, tracer.graph.name_of(answer))
        self._variants = (variant, *self._variants[:MOST_VARIANTS])
        return answer


def activation_name(graph: Graph) -> Activation | None:
    found = formulas.activation_of(graph.result)
    return found[0] if found and found[1].variable == "x" and not _child_calls(graph) else None


def _child_calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "child"]


def _swiglu_children(graph: Graph) -> list[str] | None:
    calls = _child_calls(graph)
    if len(calls) != 3 or graph.result is not calls[2] or any(call.args[0].variable != "x" for call in calls[:2]):
        return None
    gated = formulas.gated_product(calls[2].args[0])
    if not gated or gated[0] != "silu" or set(gated[1:]) != set(calls[:2]):
        return None
    names = [call.args[1] for call in (*gated[1:], calls[2])]
    return names if len(set(names)) == 3 else None


_activation_name, _swiglu_projections = Question(activation_name), Question(_swiglu_children)


def is_silu(activation: Any) -> bool:
    return _activation_name.ask(activation) == "silu"


def swiglu_projections(module: nn.Module) -> list[str] | None:
    """The names of the children gate, up and down, if each is an nn.Linear in ``down(silu(gate(x)) * up(x))``.

    The answer holds for every `x`. The caller must still look for hooks on those three children.
    """
    return _swiglu_projections.ask(module)
