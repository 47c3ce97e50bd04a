"""NPU kernels that run a CPU function on the same bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import dtypes, internals, randomness, syncs
from .counting import COUNTERS, tally_attention
from .memory import CPU, Move, host_view, results_to
from .operands import Operands
from .substitutes import SUBSTITUTES

Kernel = Callable[..., Any]

_TAKE_HOST_TENSORS = (
    "index", "_index_put_impl_", "_foreach_", "_fused_", "_ctc_loss", "_pack_padded", "_pad_packed", "lstm",
)  # fmt: skip
_HOST_ARGUMENTS = ("actual_seq_qlen", "actual_seq_kvlen", "seed", "offset")  # Tensors in the _v3 operators.
_FIRST_HOST_RESULT = {"npu_fusion_attention_v3": 4, "_pack_padded_sequence": 1, "_pad_packed_sequence": 1}

_calls = COUNTERS.calls


def _name(op: internals.Operator) -> str:
    return internals.schema(op).name.partition("::")[2]


def _results(name: str, result: Any, device: torch.device) -> Any:
    if first := _FIRST_HOST_RESULT.get(name):
        return *results_to(result[:first], device), *result[first:]
    return results_to(result, device)


def _scratch(out: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    """The CPU kernel may resize an ``out`` argument, which a view of the card's memory does not allow."""
    return out.clone() if isinstance(out, Tensor) else [tensor.clone() for tensor in out]


def _write_back(out: Any, value: Any) -> None:
    for target, source in [(out, value)] if isinstance(out, Tensor) else zip(out, value, strict=True):
        host_view(target if target.shape == source.shape else target.resize_(source.shape)).copy_(source)


def aten_kernel(op: internals.Operator) -> Kernel:
    """Runs the operator's own CPU kernel."""
    schema, name = internals.schema(op), _name(op)
    compute = internals.entry_point(op)
    if substitute := SUBSTITUTES.get(f"{name}.{schema.overload_name}".removesuffix(".")):
        compute = functools.partial(substitute, compute)
    outs = [argument.name for argument in schema.arguments if argument.is_out]
    returns_self = bool(schema.returns) and schema.returns[0].alias_info is not None
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    may_mix = name.startswith(_TAKE_HOST_TENSORS)
    reads_card = syncs.RULES.get(name)

    def run(*args: Any, **kwargs: Any) -> Any:
        _calls[name] += 1
        with internals.no_torch_function(), internals.kernels_only():
            operands = Operands(args, kwargs)
            device = operands.device(name, may_mix)
            operands.check_dtypes(name)
            if reads_card and reads_card(args, kwargs):
                _calls["host_sync"] += 1
            for out in outs:
                operands.kwargs[out] = _scratch(operands.kwargs[out])
            if is_random:
                with randomness.drawing(device, operands.generator):
                    result = compute(*operands.args, **operands.kwargs)
            else:
                result = compute(*operands.args, **operands.kwargs)
            if not outs:
                return args[0] if returns_self else _results(name, result, device)
            for out in outs:
                _write_back(kwargs[out], operands.kwargs[out])
            if not schema.returns:
                return None
            return kwargs[outs[0]] if len(outs) == 1 else tuple(kwargs[out] for out in outs)

    return run


def copy_kernel(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    _calls["copy_"] += 1
    with internals.no_torch_function(), internals.kernels_only():
        if isinstance(source, Tensor) and not source.is_cpu:
            if not target.is_cpu:
                dtypes.check_cast("copy_", source.dtype, target.dtype)
            elif target.numel():
                _calls["host_sync"] += 1
                torch.ops.npu.get_npu_format(source)  # Like the real copy, refuses the storages of legacy torch.save.
            source = host_view(source)
        host_view(target).copy_(source)
    return target


def cast_kernel(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    dtypes.check_cast("npu_dtype_cast", tensor.dtype, dtype)
    with internals.no_torch_function(), internals.kernels_only():
        result = internals.empty(tensor.shape, dtype=dtype, device=tensor.device)
        host_view(result).copy_(host_view(tensor))
    return result


def host_autograd_kernel(op: internals.Operator) -> Kernel:
    """Runs the operator on CPU copies, so the CPU's gradient formulas apply."""
    name = _name(op)
    reads_card = syncs.RULES.get(name)

    def run(*args: Any, **kwargs: Any) -> Any:
        _calls[name] += 1
        operands = Operands(args, kwargs, lambda tensor: Move.apply(tensor, CPU))
        device = operands.device(name, name.startswith(_TAKE_HOST_TENSORS))
        operands.check_dtypes(name)
        if reads_card and reads_card(args, kwargs):
            _calls["host_sync"] += 1
        with internals.no_autocast():
            if torch.Tag.nondeterministic_seeded in op.tags:
                with randomness.drawing(device, None):
                    result = op(*operands.args, **operands.kwargs)
            else:
                result = op(*operands.args, **operands.kwargs)
        if isinstance(result, Tensor):
            return Move.apply(result, device)
        return tuple(Move.apply(part, device) for part in result)

    return run


def fused_kernel(op: internals.Operator, function: Kernel) -> Kernel:
    """Runs our model of one of torch_npu's own operators."""
    name = _name(op)

    def run(*args: Any, **kwargs: Any) -> Any:
        _calls[name] += 1
        with internals.no_torch_function(), internals.kernels_only():
            operands = Operands(args, kwargs)
            device = operands.device(name)
            return results_to(function(*operands.args, **operands.kwargs), device)

    return run


def attention_kernel(op: internals.Operator, function: Kernel) -> Kernel:
    """Like `fused_kernel`, for operators with dozens of arguments: `function` gets them all in one mapping."""
    name = _name(op)
    defaults = {argument.name: argument.default_value for argument in internals.schema(op).arguments}

    def run(*args: Any, **kwargs: Any) -> Any:
        _calls[name] += 1
        named = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        with internals.no_torch_function(), internals.kernels_only():
            operands = Operands((), {key: value for key, value in named.items() if key not in _HOST_ARGUMENTS})
            for key in _HOST_ARGUMENTS:
                if isinstance(named.get(key), Tensor) and not named[key].is_cpu:
                    raise RuntimeError(f"{name}: {key}: tensor must be on CPU")
            device = operands.device(name)
            result = function({**named, **operands.kwargs, "device": device})
            tally_attention(name, named["input_layout"])
            return _results(name, result, device)

    return run


def missing_kernel(name: str) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"torch_npu's operator {name} is not emulated: it needs a real card")

    return run
