"""A mixture-of-experts layer in a fixed number of launches, with no wait for the card.

`Routing` sorts each token's k copies by expert, multiplies each expert's rows by its weight in one grouped matmul,
and sums the copies again by their routing weights.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from npu_compat.ascend import chips
from npu_compat.kernels import is_fusable

# From op-plugin's manuals for npu_grouped_matmul and npu_moe_token_permute.
MAX_GROUPS, MAX_LISTED_WEIGHTS, INNER_LIMIT = 1024, 128, 65536
_MAX_TOP_K, _INDEX_LIMIT = 512, 2**24 - 1
GROUPS_OF_ROWS, GROUPS_OF_K = 0, 2  # The operator's group_type.


def grouped_matmul(x: Tensor, weights: Sequence[Tensor], groups: Tensor, group_type: int, are_counts: bool) -> Tensor:
    """One launch, without a gradient. `groups` holds the size of each group, or else where each ends.

    With groups of rows, x is [M, K] and the weights are one [E, K, N] or E of [K, N]. Rows after the last group are
    left unwritten. With groups of K, x is [M, K], the one weight is [K, N], and the result is [E, M, N].
    """
    if group_type == GROUPS_OF_K:  # The operator demands a transposed x here, and an untransposed x otherwise.
        x, weights = _row_major(x.t()).t(), [_row_major(weights[0])]
    else:
        x = _row_major(x)
    # The operator takes no single count, but a single count is also an end.
    list_type = int(are_counts and len(groups) > 1)
    options = {"group_list": groups, "group_list_type": list_type, "group_type": group_type, "split_item": 2}
    return torch.ops.npu.npu_grouped_matmul([x], list(weights), **options)[0]


def _row_major(matrix: Tensor) -> Tensor:
    """CANN finds the layout from the strides, which `contiguous` leaves arbitrary for a size of 1."""
    return matrix.contiguous().view(-1).view(matrix.shape) if 1 in matrix.shape else matrix.contiguous()


def takes(x: Tensor, indices: Tensor, probs: Tensor, weights: Sequence[Tensor], experts: int) -> bool:
    """Whether the operators take tokens [T, H], their experts and routing weights [T, k], and weights like these."""
    return (
        x.dim() == indices.dim() == 2
        and indices.shape == probs.shape
        and len(x) == len(indices)
        and indices.dtype in (torch.int32, torch.int64)
        and all(is_fusable(each) and each.device == x.device for each in (x, probs, *weights))
        and all(max(weight.shape) < INNER_LIMIT for weight in weights)
        and experts <= MAX_GROUPS
        and indices.shape[1] <= _MAX_TOP_K
        and indices.numel() < _INDEX_LIMIT
        and chips.takes("npu_moe_token_permute_grad", "tokens")  # It came with op-plugin 7.2.0.
    )


class Routing:
    """The tokens of one call, sorted by expert.

    With `has_unused_rows`, an index of `experts` sends a copy to no expert here, as expert parallelism does for those
    of other ranks. Such rows sort last and are not multiplied. They count as zeros, in the result and in gradients.
    """

    def __init__(self, x: Tensor, indices: Tensor, experts: int, has_unused_rows: bool = False) -> None:
        self._indices, self._experts = indices, experts
        rows, self._order = torch.ops.npu.npu_moe_token_permute(x, indices)
        # bincount would wait for the card to learn its own size. The last bin takes the unused rows.
        self._counts = torch.histc(indices, experts + 1, 0, experts + 1)[:experts].long()
        self._is_unused = None
        if has_unused_rows:
            self._is_unused = (torch.arange(len(rows), device=x.device) >= self._counts.sum())[:, None]
        self.rows = self._without_unused(rows)

    def _without_unused(self, rows: Tensor) -> Tensor:
        return rows if self._is_unused is None else rows.masked_fill(self._is_unused, 0)

    def expert_of_each_row(self) -> Tensor:
        """An unused row is given the last expert."""
        chosen = self._indices.flatten().clamp(max=self._experts - 1)
        return torch.empty_like(chosen).scatter_(0, self._order.long(), chosen)

    def linear(self, rows: Tensor, weights: Tensor | Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
        """Each row times its expert's weight. The weights are one [E, in, out], or E of nn.Linear's [out, in]."""
        listed = [weights] if isinstance(weights, Tensor) else weights
        if torch.is_grad_enabled():
            out = _GroupedLinear.apply(rows, self._counts, *listed)
        else:
            out = grouped_matmul(rows, _operands(listed, rows.dtype), self._counts, GROUPS_OF_ROWS, True)
        if bias is not None:
            out = out + bias.index_select(0, self.expert_of_each_row()).to(out.dtype)
        return self._without_unused(out)

    def combine(self, rows: Tensor, probs: Tensor) -> Tensor:
        """[T, H]: the sum of each token's rows, each times its routing weight."""
        unpermute = functools.partial(torch.ops.npu.npu_moe_token_unpermute, rows, self._order)
        # op-plugin 7.2.0 gives the gradient of probs the dtype of the rows, which CANN refuses if the two differ.
        is_mixed = probs.dtype != rows.dtype and torch.is_grad_enabled() and (rows.requires_grad or probs.requires_grad)
        if is_mixed and not chips.takes("npu_fusion_attention", "sink"):  # That argument came with 7.3.0.
            return (unpermute().view(*probs.shape, -1) * probs[..., None]).sum(1).to(rows.dtype)
        return unpermute(probs)


def needs_stacking(weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Whether the operator cannot read these separate weights where they are, so that they are copied into one."""
    return dtype == torch.float32 or weights[0].dtype != dtype or not 1 < len(weights) <= MAX_LISTED_WEIGHTS


def _operands(weights: Sequence[Tensor], dtype: torch.dtype, for_gradient: bool = False) -> Sequence[Tensor]:
    """The weights as the operator takes them, [in, out], or [out, in] for the gradient of the rows."""
    is_linear = weights[0].dim() == 2
    if is_linear and needs_stacking(weights, dtype):
        weights = [torch.stack(list(weights))]
    if weights[0].dtype != dtype:
        weights = [weights[0].to(dtype)]
    return weights if is_linear == for_gradient else [weight.transpose(-2, -1) for weight in weights]


class _GroupedLinear(torch.autograd.Function):
    """torch_npu has no gradient for the grouped matmul. A stacked copy of the weights is not kept for backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, counts, *weights)
        # A gradient in its parameter's own layout is kept as it is, and any other is copied.
        ctx.is_output_major = weights[0].dim() == 2 or weights[0].stride(-2) == 1
        return grouped_matmul(rows, _operands(weights, rows.dtype), counts, GROUPS_OF_ROWS, True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, counts, *weights = ctx.saved_tensors
        of_rows, grad = None, grad.contiguous()
        if ctx.needs_input_grad[0]:
            of_rows = grouped_matmul(grad, _operands(weights, rows.dtype, True), counts, GROUPS_OF_ROWS, True)
        if any(ctx.needs_input_grad[2:]):
            left, right = (grad, rows) if ctx.is_output_major else (rows, grad)
            stacked = grouped_matmul(left.t(), [right], counts, GROUPS_OF_K, True).to(weights[0].dtype)
            if weights[0].dim() == 2:
                return of_rows, None, *stacked.unbind()
            return of_rows, None, stacked.transpose(1, 2) if ctx.is_output_major else stacked
        return of_rows, None, *[None] * len(weights)


def first_tokens(x: Tensor, indices: Tensor, probs: Tensor, *others: Any) -> tuple[Any, ...]:
    """Smaller arguments for the first-call check."""
    return x[:256], indices[:256], probs[:256], *others
