"""Collectives over the first dimension, with gradients, for tensor and sequence parallelism."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def all_gather_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """The result and, with `async_op`, the work to wait for. The raw functions have no gradient."""
    gathered = input_.new_empty(dist.get_world_size(process_group) * len(input_), *input_.shape[1:])
    return gathered, dist.all_gather_into_tensor(gathered, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    ranks = dist.get_world_size(process_group)
    if len(input_) % ranks:
        raise ValueError(f"reduce_scatter cannot divide {len(input_)} rows among {ranks} ranks")
    share = input_.new_empty(len(input_) // ranks, *input_.shape[1:])
    return share, dist.reduce_scatter_tensor(share, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """Sums in place if `input_` is contiguous."""
    total = input_.contiguous()
    return total, dist.all_reduce(total, group=process_group, async_op=async_op)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, raw: Callable[..., Any], adjoint: Any) -> Tensor:
        ctx.group, ctx.adjoint = group, adjoint
        return raw(tensor, group)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.adjoint is None else ctx.adjoint(grad, ctx.group)[0], None, None, None


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    return _Collective.apply(input_, process_group, all_gather_raw, reduce_scatter_raw)


def reduce_scatter(input_: Tensor, process_group: Any) -> Tensor:
    return _Collective.apply(input_, process_group, reduce_scatter_raw, all_gather_raw)


def all_reduce(input_: Tensor, process_group: Any) -> Tensor:
    """Every rank goes on with the same sum, so the gradient passes through unchanged."""
    return _Collective.apply(input_, process_group, all_reduce_raw, None)


def _marked(model: nn.Module, mark: str) -> list[Tensor]:
    """Sorted by name, because ranks may hold their other parameters in different orders."""
    parameters = dict(model.named_parameters())
    return [parameters[name] for name in sorted(parameters) if getattr(parameters[name], mark, False)]


def sync_shared_params(model: nn.Module, process_group: Any) -> None:
    for parameter in _marked(model, "_shared_params"):
        dist.broadcast(parameter.detach(), dist.get_global_rank(process_group, 0), process_group)


def allreduce_sequence_parallel_grad(model: nn.Module, process_group: Any) -> None:
    grads = [each.grad.detach() for each in _marked(model, "_sequence_parallel") if each.grad is not None]
    if grads:
        totals, _ = all_reduce_raw(torch.cat([grad.flatten() for grad in grads]), process_group)
        for grad, total in zip(grads, totals.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(total.view(grad.shape))


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """This rank's part of `dim`. The first ranks take what does not divide evenly."""
    return len(range(local_rank, dim // multiple_of, world_size)) * multiple_of
