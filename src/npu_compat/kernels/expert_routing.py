"""A mixture-of-experts layer in a fixed number of launches, with no wait for the card in forward.

`Routing` sorts each token's k copies by expert, multiplies each expert's rows by its weight in one grouped matmul,
and sums the copies again by their routing weights. There are T tokens of width H, and so T * k rows. `order` gives
the row of each copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.ascend import chips
from npu_compat.kernels import experts, is_fusable
from npu_compat.kernels.gradients import needs_own_backward
from npu_compat.torch_internals import backward

# From op-plugin's manual for npu_moe_token_permute.
_MAX_TOP_K, _INDEX_LIMIT = 512, 2**24 - 1
_CHECKED_TOKENS = 256


def takes(x: Tensor, indices: Tensor, probs: Tensor, weights: Sequence[Tensor], count: int) -> bool:
    """Whether the operators take tokens [T, H], their experts and routing weights [T, k], and weights like these."""
    return (
        x.dim() == indices.dim() == 2
        and indices.shape == probs.shape
        and len(x) == len(indices)
        and indices.dtype in (torch.int32, torch.int64)
        and indices.device == x.device
        and all(is_fusable(each) and each.device == x.device for each in (x, probs, *weights))
        and all(max(weight.shape) < experts.INNER_LIMIT for weight in weights)
        and count <= experts.MAX_GROUPS
        and indices.shape[1] <= _MAX_TOP_K
        and indices.numel() < _INDEX_LIMIT
        and chips.takes("npu_moe_token_permute_grad", "tokens")  # It came with op-plugin 7.2.0.
    )


def first_tokens(x: Tensor, indices: Tensor, probs: Tensor, *others: Any) -> tuple[Any, ...]:
    """Smaller arguments for the first-call check of a whole layer."""
    return x[:_CHECKED_TOKENS], indices[:_CHECKED_TOKENS], probs[:_CHECKED_TOKENS], *others


class Routing:
    """The tokens of one call, sorted by expert.

    With `has_unused_rows`, an index of `count` sends a copy to no expert here, as expert parallelism does for those
    of other ranks. Such rows sort last and are not multiplied. They count as zeros, in the result and in gradients.
    With `skips_idle`, the listed weights of an expert without tokens get no gradient, instead of zeros.
    """

    def __init__(
        self, x: Tensor, indices: Tensor, count: int, has_unused_rows: bool = False, skips_idle: bool = False
    ) -> None:
        permute = _Permute.apply if needs_own_backward(x) else torch.ops.npu.npu_moe_token_permute
        self.rows, self._order = permute(x, indices)
        self._indices = indices
        # bincount would wait for the card to learn its own size. The last bin takes the unused rows.
        self._counts = torch.histc(indices, count + 1, 0, count + 1)[:count].long()
        self._host_counts = experts.HostCounts(self._counts) if skips_idle else None
        self._is_unused = None
        if has_unused_rows:
            self._is_unused = (torch.arange(len(self.rows), device=x.device) >= self._counts.sum())[:, None]

    def expert_of_each_row(self) -> Tensor:
        """They are int32, since CANN scatters int64 on the slow AI CPU. An unused row is given the last expert."""
        chosen = self._indices.flatten().int().clamp(max=len(self._counts) - 1)
        return torch.empty_like(chosen).scatter_(0, self._order.long(), chosen)

    def linear(self, rows: Tensor, weights: Tensor | Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
        """Each row times its expert's weight. The weights are one [E, in, out], or E of nn.Linear's [out, in]."""
        out = experts.grouped_linear(rows, self._counts, weights, self._is_unused, self._host_counts)
        return out if bias is None else out + bias.index_select(0, self.expert_of_each_row()).to(out.dtype)

    def combine(self, rows: Tensor, probs: Tensor) -> Tensor:
        """[T, H]: the sum of each token's rows, each times its routing weight."""
        if self._is_unused is not None:
            rows = rows.masked_fill(self._is_unused, 0)
        if needs_own_backward(rows, probs):
            return _Combine.apply(rows, self._order, probs)
        if torch.is_grad_enabled() and probs.dtype != rows.dtype and not _has_mixed_gradient():  # It is being compiled.
            return (_copies(rows, self._order.view(probs.shape)) * probs[..., None]).sum(1).to(rows.dtype)
        return torch.ops.npu.npu_moe_token_unpermute(rows, self._order, probs)


def _has_mixed_gradient() -> bool:
    """op-plugin 7.2.0 gives the gradient of probs the dtype of the rows, which CANN refuses if the two differ."""
    # Compat: torch < 2.9. Later torch_npus all have op-plugin 7.3.0, which is told by this new argument.
    return chips.takes("npu_fusion_attention", "sink")


def _copies(rows: Tensor, order: Tensor) -> Tensor:
    """[T, k, H] in float32, for an order of [T, k]."""
    # Compat: torch < 2.8. Under vmap, its index_select takes only int64.
    return rows.index_select(0, order.flatten().long()).view(*order.shape, -1).float()


def _permute_gradient(grad: Tensor, order: Tensor) -> Tensor:
    # The operator takes only the sizes and dtype of the tokens and of their indices.
    tokens = grad.new_empty(len(order), grad.shape[1])
    return torch.ops.npu.npu_moe_token_permute_grad(tokens, grad, order, order.flatten())


def _plain_permute_gradient(grad: Tensor, order: Tensor) -> Tensor:
    return _copies(grad, order).sum(1).to(grad.dtype)


def _combine_gradients(grad: Tensor, rows: Tensor, order: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    if probs.dtype == rows.dtype or _has_mixed_gradient():
        return torch.ops.npu.npu_moe_token_unpermute_grad(rows, grad, order, probs)
    if rows.dtype == torch.float16:  # A scaled gradient of float32 probs may not fit in float16.
        return _plain_combine_gradients(grad, rows, order, probs)
    of_rows, of_probs = torch.ops.npu.npu_moe_token_unpermute_grad(rows, grad, order, probs.to(rows.dtype))
    return of_rows, of_probs.to(probs.dtype)


def _plain_combine_gradients(grad: Tensor, rows: Tensor, order: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    grad = grad.float().unsqueeze(1)
    shares = (grad * probs[..., None]).reshape(rows.shape).to(rows.dtype)
    of_probs = (_copies(rows, order.view(probs.shape)) * grad).sum(-1)
    return shares.new_zeros(rows.shape).index_add(0, order, shares), of_probs.to(probs.dtype)


_checked_permute_gradient = experts.CheckedBackward(
    "the gradient of the experts' tokens", _permute_gradient, _plain_permute_gradient
)
_checked_combine_gradients = experts.CheckedBackward(
    "the gradient of the experts' weighted sum", _combine_gradients, _plain_combine_gradients
)


class _Permute(torch.autograd.Function):
    """torch_npu's own gradient has no second derivative, and in 7.2.0 it forbids a later write to the tokens."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        rows, order = torch.ops.npu.npu_moe_token_permute(x, indices)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(order.view(indices.shape))
        return rows, order

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, None]:
        gradient = _plain_permute_gradient if torch.is_grad_enabled() else _checked_permute_gradient
        return None if grad is None else gradient(grad.contiguous(), *backward.saved_tensors(ctx)), None


class _Combine(torch.autograd.Function):
    """torch_npu's own gradient has no second derivative."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, probs: Tensor) -> Tensor:
        ctx.save_for_backward(rows, order, probs)
        return torch.ops.npu.npu_moe_token_unpermute(rows, order, probs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        gradients = _plain_combine_gradients if torch.is_grad_enabled() else _checked_combine_gradients
        of_rows, of_probs = gradients(grad.contiguous(), *backward.saved_tensors(ctx))
        return of_rows, None, of_probs
