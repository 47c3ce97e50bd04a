"""NPU kernels that run a CPU function on the same bytes. Every one of them passes through `launch`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import internals, randomness, refusals, result_dtypes, syncs
from .counting import COUNTERS, tally_attention
from .memory import CPU, Move, host_view, results_to
from .operands import Operands
from .substitutes import SUBSTITUTES, matmul_gradients

Kernel = Callable[..., Any]

_HOST_ARGUMENTS = ("actual_seq_qlen", "actual_seq_kvlen", "seed", "offset")  # Tensors in the _v3 operators.
FIRST_HOST_RESULT = {"npu_fusion_attention_v3": 4, "_pack_padded_sequence": 1}

HOOKS: list[Callable[[Operands, Callable[[Operands], Any], Callable[[], Any]], Any]] = []
"""Each stands around every launch, as ``hook(operands, compute, proceed)``, and returns the launch's result.

``proceed()`` runs the launch and gives its results on the card. ``compute(operands)`` gives them on the host, and
can be called again later; it writes to the arguments of an in-place operator, but not to ``out=``.
"""


def launch(operands: Operands, compute: Callable[[Operands], Any], deliver: Callable[[Any], Any] | None = None) -> Any:
    """Count one operator call, refuse it if a card would, compute it on the host and hand its results to the card."""
    COUNTERS.calls[operands.name] += 1
    operands.check()
    if syncs.waits(operands.name, *operands.given):
        COUNTERS.calls["host_sync"] += 1

    def proceed() -> Any:
        result = compute(operands)
        if deliver:
            return deliver(result)
        if first := FIRST_HOST_RESULT.get(operands.name):
            return *results_to(result[:first], operands.device), *result[first:]
        return results_to(result, operands.device)

    for hook in HOOKS:
        proceed = functools.partial(hook, operands, compute, proceed)
    return proceed()


def _below_autograd(kernel: Kernel) -> Kernel:
    """The CPU operators that a kernel calls must be hidden from autograd, autocast and __torch_function__."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with internals.no_torch_function(), internals.kernels_only():
            return kernel(*args, **kwargs)

    return run


def _seeded(operands: Operands) -> contextlib.AbstractContextManager[None]:
    is_random = torch.Tag.nondeterministic_seeded in operands.operator.tags
    return randomness.drawing(operands.device, operands.generator) if is_random else contextlib.nullcontext()


def _scratch(out: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    """The CPU kernel may resize an ``out`` argument, which a view of the card's memory does not allow."""
    return out.clone() if isinstance(out, Tensor) else [tensor.clone() for tensor in out]


def _write_back(out: Any, value: Any) -> None:
    for target, source in [(out, value)] if isinstance(out, Tensor) else zip(out, value, strict=True):
        host_view(target if target.shape == source.shape else target.resize_(source.shape)).copy_(source)


def aten_kernel(op: internals.Operator) -> Kernel:
    """Runs the operator's own CPU kernel."""
    schema, function = internals.schema(op), internals.entry_point(op)
    if substitute := SUBSTITUTES.get(op.name().partition("::")[2]):
        function = functools.partial(substitute, function)
    function = result_dtypes.as_on_a_card(op, function)
    outs = [argument.name for argument in schema.arguments if argument.is_out]
    returns_self = bool(schema.returns) and schema.returns[0].alias_info is not None

    def compute(operands: Operands) -> Any:
        scratch = {out: _scratch(operands.kwargs[out]) for out in outs}
        with _seeded(operands):
            result = function(*operands.args, **{**operands.kwargs, **scratch})
        return tuple(scratch.values()) if outs else result

    def write_outs(targets: list[Any], values: Any) -> Any:
        for target, value in zip(targets, values, strict=True):
            _write_back(target, value)
        return None if not schema.returns else targets[0] if len(outs) == 1 else tuple(targets)

    def run(*args: Any, **kwargs: Any) -> Any:
        operands = Operands(op, args, kwargs)
        if outs:
            return launch(operands, compute, functools.partial(write_outs, [kwargs[out] for out in outs]))
        return launch(operands, compute, (lambda _: args[0]) if returns_self else None)

    return _below_autograd(run)


def copy_kernel(op: internals.Operator) -> Kernel:
    def run(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        if target.is_cpu and target.numel():
            torch.ops.npu.get_npu_format(source)  # Like the real copy, refuses the storages of legacy torch.save.
        operands = Operands(op, (target, source), {"non_blocking": non_blocking})
        return launch(operands, lambda host: host.args[0].copy_(host.args[1]), lambda _: target)

    return _below_autograd(run)


def host_autograd_kernel(op: internals.Operator) -> Kernel:
    """Runs the operator on CPU copies, so the CPU's gradient formulas apply."""
    function = functools.partial(result_dtypes.padded_lstm, op) if op.name() == "aten::lstm.data" else op

    def compute(operands: Operands) -> Any:
        with internals.no_autocast(), _seeded(operands):
            return function(*operands.args, **operands.kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        operands = Operands(op, args, kwargs, lambda tensor: Move.apply(tensor, CPU))
        return launch(operands, compute, lambda result: results_to(result, operands.device, Move.apply))

    return run


def decomposed_kernel(op: internals.Operator) -> Kernel:
    """Runs torch's formula in other operators, unless a card would refuse the call."""
    formula, own = result_dtypes.as_on_a_card(op, internals.decomposition(op)), refusals.rules.of(op.name())

    def run(*args: Any, **kwargs: Any) -> Any:
        refusals.check(own.name, own, args, kwargs)
        return formula(*args, **kwargs)

    return run


def matmul_backward_kernel(op: internals.Operator) -> Kernel:
    """torch_npu's gradient of this operator calls CANN directly, so a second derivative uses plain products."""

    def run(*args: Any) -> Any:
        if torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            Operands(op, args, {}, lambda tensor: tensor).check()
            return matmul_gradients(torch.matmul, *args)
        with internals.kernels_only():
            return op(*args)

    return run


def fused_kernel(op: internals.Operator, model: Kernel) -> Kernel:
    """Runs our model of one of torch_npu's own operators."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return launch(Operands(op, args, kwargs), lambda host: model(*host.args, **host.kwargs))

    return _below_autograd(run)


def attention_kernel(op: internals.Operator, model: Kernel) -> Kernel:
    """Like `fused_kernel`, for operators with dozens of arguments: `model` gets them all in one mapping."""
    defaults = {argument.name: argument.default_value for argument in internals.schema(op).arguments}

    def run(*args: Any, **kwargs: Any) -> Any:
        named = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        operands = Operands(op, (), {key: value for key, value in named.items() if key not in _HOST_ARGUMENTS})
        on_host = {key: named[key] for key in _HOST_ARGUMENTS if key in named}
        for key, value in on_host.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                raise RuntimeError(f"{operands.name}: {key}: tensor must be on CPU")
        result = launch(operands, lambda host: model({**on_host, **host.kwargs, "device": host.device}))
        tally_attention(operands.name, named["input_layout"])
        return result

    return _below_autograd(run)


def missing_kernel(op: internals.Operator) -> Kernel:
    raise NotImplementedError(
        f"torch_npu's operator {op.name().partition('::')[2]} is not emulated: it needs a real card"
    )
