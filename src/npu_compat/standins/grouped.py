"""One matrix product for each expert's rows, which grouped_gemm and transformer_engine both offer."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from npu_compat.kernels import announce_unfused, experts, is_fusable
from npu_compat.kernels.checked import Fusion
from npu_compat.kernels.precision import without_autocast
from npu_compat.torch_internals import capture


def grouped_linear(rows: Tensor, sizes: Any, weights: Sequence[Tensor], name: str) -> Tensor:
    """[M, in] rows, sorted by expert, each times its expert's weight. An idle expert's gradient is zero, as on CUDA.

    The weights are one [E, in, out], or E of nn.Linear's [out, in]. `name` is what the caller calls `sizes`.
    """
    sizes = tuple(map(operator.index, sizes.tolist() if isinstance(sizes, Tensor) else sizes))
    is_stacked = weights[0].dim() == 3
    count = len(weights[0]) if is_stacked else len(weights)
    if len(sizes) != count or min(sizes, default=-1) < 0 or sum(sizes) != len(rows):
        raise ValueError(f"{name} must share the {len(rows)} rows among {count} experts, but is {list(sizes)!r:.80}")
    if rows.shape[1] != weights[0].shape[1] or rows.dtype != weights[0].dtype:
        raise ValueError(
            f"rows of {rows.shape[1]} {rows.dtype} channels do not fit weights that take "
            f"{weights[0].shape[1]} {weights[0].dtype} channels"
        )
    with without_autocast(rows):
        return (_PRODUCT if is_fusable(rows) and count > 1 else _plain)(rows, sizes, *weights)


def _plain(rows: Tensor, sizes: tuple[int, ...], *weights: Tensor) -> Tensor:
    matrices = weights[0].unbind() if weights[0].dim() == 3 else [weight.t() for weight in weights]
    return torch.cat([part @ matrix for part, matrix in zip(rows.split(list(sizes)), matrices, strict=True)])


def _fused(rows: Tensor, sizes: tuple[int, ...], *weights: Tensor) -> Tensor | None:
    fits = len(sizes) <= experts.MAX_GROUPS and max(weights[0].shape) < experts.INNER_LIMIT
    if fits and all(map(is_fusable, weights)):
        return _GroupedProduct.apply(rows, sizes, *weights)
    announce_unfused("npu_grouped_matmul", rows)
    return None


def _operands(weights: Sequence[Tensor], is_backward: bool) -> Sequence[Tensor]:
    """The weights as [in, out], or as [out, in] for the gradient of the rows."""
    is_output_major = weights[0].dim() == 2
    if is_output_major and experts.needs_stacking(weights, weights[0].dtype):
        weights = [torch.stack(list(weights))]
    return weights if is_output_major == is_backward else [weight.mT for weight in weights]


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sizes: tuple[int, ...], *weights: Tensor) -> Tensor:
        counts = capture.to_device(torch.tensor(sizes, device="cpu"), rows.device)
        ctx.idle = [expert for expert, size in enumerate(sizes) if not size]
        ctx.save_for_backward(rows, counts, *weights)
        return experts.grouped_matmul(rows, _operands(weights, False), counts, experts.GROUPS_OF_ROWS, True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, counts, *weights = ctx.saved_tensors
        of_rows, grad = None, grad.contiguous()
        if ctx.needs_input_grad[0]:
            of_rows = experts.grouped_matmul(grad, _operands(weights, True), counts, experts.GROUPS_OF_ROWS, True)
        if not any(ctx.needs_input_grad[2:]):
            return of_rows, None, *[None] * len(weights)
        is_stacked = weights[0].dim() == 3
        left, right = (rows, grad) if is_stacked else (grad, rows)
        stacked = experts.grouped_matmul(left.t(), [right], counts, experts.GROUPS_OF_K, True)
        if ctx.idle:  # The card may leave an empty group's product unwritten.
            stacked.index_fill_(0, capture.to_device(torch.tensor(ctx.idle, device="cpu"), rows.device), 0)
        return (of_rows, None, stacked) if is_stacked else (of_rows, None, *stacked.unbind())


_PRODUCT = Fusion("grouped linear", "experts", _fused, _plain)
