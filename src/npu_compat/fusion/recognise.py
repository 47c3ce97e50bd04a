"""From a pure function and one call's arguments to the variant that serves all calls like it."""

from __future__ import annotations

import functools
import operator
import weakref
from types import FunctionType
from typing import Any

import torch

from npu_compat.core import routes
from npu_compat.fusion import codegen, formulas, inference, narrowing
from npu_compat.fusion.allowed import Refusal
from npu_compat.fusion.definition import Definition, Served, Variant
from npu_compat.fusion.graph import RESHAPES, Graph, Node, nodes_in
from npu_compat.fusion.kinds import NORM
from npu_compat.fusion.stubs import Parameters
from npu_compat.fusion.tracer import Tracer
from npu_compat.kernels import checked
from npu_compat.torch_internals import trial

# An odd call, such as an empty batch, says nothing of the others. After this many, the fault is not in the shapes.
_MOST_REFUSED_SHAPES = 4


def first_call(
    definition: Definition, function: FunctionType, arguments: tuple[Any, ...], card: torch.device
) -> Served:
    """Traces and checks the function, adds a variant to the definition, and serves the call."""
    tracer = Tracer(len(arguments), definition.integers)
    graph = tracer.graph
    _guard_modes(graph)
    try:
        with checked.aside(card):
            tracer.run(function, arguments)
            own = functools.partial(Parameters.of(function.__code__).call, function, arguments)
            verdict, variant = _checked_variant(definition, tracer, own)
    except Refusal as refusal:
        return _refuse(definition, graph, str(refusal))
    except trial.RefusedError as refusal:  # If the arguments are at fault, the user's code will now say so.
        return _refuse(definition, graph, f"trying it raised {refusal}", only=tracer.inputs)
    else:
        if verdict.outcome == "declined":
            return _refuse(definition, graph, checked.DECLINED, only=tracer.inputs)
    finally:
        tracer.release()
    if verdict.outcome == "wrong":
        _refuse(definition, graph, verdict.why)
        checked.announce_wrong(definition.name, definition.kind, verdict.why)
        return None
    if verdict.outcome == "inconclusive" and definition.inconclusive_checks < checked.MOST_CHECKS:
        definition.inconclusive_checks += 1
    else:
        definition.variants += (variant,)
    return variant(function, arguments) or None


def can_still_serve(variant: Variant) -> bool:
    """A variant that guards on a class is useless once that class has been freed."""
    return all(each() is not None for each in variant.__globals__.values() if type(each) is weakref.ref)


def _guard_modes(graph: Graph) -> None:
    """Autocast decides the dtypes in the trace, and gradients need a check of their own."""
    graph.guard(f"{graph.name_of(torch.is_grad_enabled)}() is {torch.is_grad_enabled()}")
    # The public names have our wrappers, which translate "cuda" and take ten times as long.
    is_any_on = torch._C._is_any_autocast_enabled
    graph.guard(f"{graph.name_of(is_any_on)}() is {is_any_on()}")
    for device in ("npu", "cpu") if is_any_on() else ():
        for ask in (torch._C.is_autocast_enabled, torch._C.get_autocast_dtype):
            graph.guard(f"{graph.name_of(ask)}({device!r}) is {graph.name_of(ask(device))}")


def _refuse(definition: Definition, graph: Graph, why: str, only: dict[Node, Any] | None = None) -> Served:
    """Makes the calls that pass the guards keep the user's code. With `only`, the inputs' shapes must recur too."""
    if only and definition.refused_shapes < _MOST_REFUSED_SHAPES:
        definition.refused_shapes += 1
        for node in only:
            if node.shape is not None:
                graph.guard(f"{node.variable}.shape == {node.shape}")
    record = functools.partial(checked.record_unfused, definition.name, definition.kind, why)
    definition.variants += (codegen.guarded(graph, f"{graph.name_of(record)}()"),)
    record()
    return None


def _checked_variant(definition: Definition, tracer: Tracer, own: Any) -> tuple[checked.Verdict, Variant]:
    """The result must be that of the user's own function, which `own` calls.

    The gradients must be those of its operators as they were traced, since a backward pass through the function itself
    would fire the hooks on its inputs and weights.
    """
    graph, inputs = tracer.graph, list(tracer.inputs)
    plain = codegen.function_of(graph, inputs, graph.needed(nodes_in(graph.result)), graph.result)
    needs_gradients = torch.is_grad_enabled() and any(
        getattr(x, "requires_grad", False) for x in tracer.inputs.values()
    )
    if not _fuse(graph, needs_gradients):
        calls_torchs = any(node.op == "rms_norm" for node in graph.nodes)
        raise Refusal("it leaves the norm to `F.rms_norm`" if calls_torchs else "it computes no formula that is fused")
    steps = graph.needed([*nodes_in(graph.result), *graph.conditions])
    for step in steps:
        inference.skip_wrapper(step)
    fused = codegen.function_of(graph, inputs, steps, graph.result)
    verdict = checked.compare(fused, plain, list(tracer.inputs.values()), own, {node.dtype for node in graph.nodes})
    entry = graph.name_of(checked.fused_entry(definition.kind))
    return verdict, codegen.variant_of(graph, steps, f"{graph.name_of(routes.FUSIONS)}[{definition.name!r}] = {entry}")


def _fuse(graph: Graph, needs_gradients: bool) -> bool:
    """Replaces the last node of each formula by a call of its kernel. Returns whether there was any."""
    matches = formulas.matches_in(graph, nodes_in(graph.result), may_narrow=narrowing.ends_narrow)
    tables: dict[Any, list[Node]] = {}
    narrower = narrowing.Narrower(graph)
    for root, match in reversed(matches.items()):
        for operand in match.of_fixed_width:
            graph.fix_width(operand)
        _keep_reshapes_true(graph, root, match)
        operands = [narrower.twin(each, before=root) for each in match.operands]
        sources = [narrower.table(each, before=root) for each in match.tables]
        if match.make_tables:  # The tables of q serve k too.
            key = (match.make_tables, *match.tables)
            if key not in tables:
                both = graph.insert(root, "tables", match.make_tables, *sources)
                tables[key] = [graph.insert(root, "getitem", operator.getitem, both, index) for index in (0, 1)]
            operands += tables[key]
        else:
            operands += sources
        options = dict(match.options)
        if match.kind == NORM and needs_gradients:
            options["formula_saves"] = _which_are_saved(graph, root, match.operands)
        shortcut = None if needs_gradients else inference.shortcut_for(match, operands)
        root.op, root.function, root.args = "fused", shortcut or match.kernel, tuple(operands)
        root.kwargs = {} if shortcut else options
    return bool(matches)


def _which_are_saved(graph: Graph, root: Node, operands: tuple[Node, ...]) -> tuple[bool, ...]:
    """Whether the formula saves each operand itself for backward, and not a copy of it in another dtype."""
    factors = set()
    for step in graph.needed([root], given=operands):
        if step.op in ("mul", "div") and len(step.operands) == 2:
            # A factor is saved for the gradient of the other, which has one if it was computed from x.
            for factor, other in (step.operands, step.operands[::-1]):
                if any(operands[0] in each.operands for each in graph.needed([other])):
                    factors.add(factor)
    return tuple(operand in factors for operand in operands)


def _keep_reshapes_true(graph: Graph, root: Node, match: formulas.Match) -> None:
    """A formula was matched on the traced shapes. A reshape inside it must only split or join the last dimension."""
    x = match.operands[0].uncast
    assert x.shape is not None
    for step in graph.needed([root], given=(*match.operands, *match.tables)):
        if step.op in RESHAPES and step.shape is not None:
            sizes = step.args[1] if step.op.endswith("_as") else step.requested_sizes()
            check = graph.insert(root, "check", _keeps_rows, sizes, x, step.shape[len(x.shape) - 1 :])
            graph.require(check, "{}")


def _keeps_rows(sizes: Any, x: torch.Tensor, last_sizes: tuple[int, ...]) -> bool:
    sizes = sizes.shape if isinstance(sizes, torch.Tensor) else sizes
    expected = (*x.shape[:-1], *last_sizes)
    return len(sizes) == len(expected) and all(size in (-1, each) for size, each in zip(sizes, expected, strict=True))
