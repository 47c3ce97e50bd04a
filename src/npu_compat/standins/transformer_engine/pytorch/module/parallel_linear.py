"""A linear layer whose weight is shared among ranks by its outputs ("column") or by its inputs ("row")."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from npu_compat.kernels.precision import without_autocast

from ..distributed import SumOverRanks, allreduce, gather_along_first_dim, reduce_scatter_along_first_dim
from .base import TransformerEngineBaseModule

MODES = ("column", "row", None)


def linear(
    layer: TransformerEngineBaseModule, mode: str | None, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Under sequence parallelism, a column layer takes this rank's part of the tokens and a row layer gives it."""
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"the input has {x.shape[-1]} channels, but this rank's weight takes {weight.shape[1]}")
    with without_autocast(x):
        if layer.tp_size == 1 or mode is None:
            return functional.linear(x, weight, bias)
        if mode == "column":
            return _ColumnLinear.apply(x, weight, bias, layer.tp_group, layer.sequence_parallel)
        total = SumOverRanks.apply(functional.linear(x, weight), layer.tp_group, layer.sequence_parallel)
        return total if bias is None else total + bias


class _ColumnLinear(torch.autograd.Function):
    """Keeps only this rank's part of the input. In backward, each collective runs beside one of the two products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Any, is_sharded: bool) -> Tensor:
        ctx.group, ctx.is_sharded = group, is_sharded
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        whole = gather_along_first_dim(x, group)[0] if is_sharded else x
        return functional.linear(whole, weight, bias).detach()  # autograd would forbid writing to a view.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x = of_weight = gathering = reducing = None
        rows = grad.reshape(-1, grad.shape[-1])
        if x is not None and ctx.is_sharded:
            x, gathering = gather_along_first_dim(x, ctx.group, async_op=True)
        with without_autocast(grad):
            if ctx.needs_input_grad[0]:
                partial = (rows @ weight).view(*grad.shape[:-1], weight.shape[1])
                reduce = reduce_scatter_along_first_dim if ctx.is_sharded else allreduce
                of_x, reducing = reduce(partial, ctx.group, async_op=True)
            if gathering is not None:
                gathering.wait()
            if x is not None:
                of_weight = rows.t() @ x.reshape(-1, x.shape[-1])
        of_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        if reducing is not None:
            reducing.wait()
        return of_x, of_weight, of_bias, None, None


def returned_norm_output(layer: TransformerEngineBaseModule, mode: str | None, normalised: Tensor) -> Tensor:
    if layer.return_layernorm_output_gathered and mode == "column" and layer.sequence_parallel:
        return _Gathered.apply(normalised, layer.tp_group)
    return normalised


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return gather_along_first_dim(x, group)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return reduce_scatter_along_first_dim(grad, ctx.group)[0], None
