"""The forward and the backward pass as separate calls, which flash_attn and torch's operators both offer.

Ring attention merges the outputs of several blocks of keys by their log-sum-exp. It then hands the merged output and
log-sum-exp to each block's backward pass, which must yield that block's share of the gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.attention import engine, first_order, merged, training_operator
from npu_compat.attention.pattern import Pattern
from npu_compat.attention.plan import plan
from npu_compat.attention.rows import STATISTICS_LANES, placed_plan
from npu_compat.attention.scoring import Scoring
from npu_compat.kernels.precision import without_autocast
from npu_compat.torch_internals import generators


class Passes(NamedTuple):
    """One attention call, apart from its checked q, k and v. The log-sum-exp is [B, N, S], or [N, T] when packed."""

    layout: str  # BSND or TND.
    pattern: Pattern  # A batch uses only its band.
    scoring: Scoring
    bias: Tensor | None = None  # For a batch only, with four dimensions.

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the log-sum-exp, and the random state that `backward` needs to repeat the dropout."""
        state = (
            generators.default_generator(q.device).get_state()
            if self.scoring.dropout
            else torch.zeros(16, dtype=torch.uint8, device="cpu")
        )
        out, lse = self._attend(q, k, v)
        return out.contiguous(), lse.detach().contiguous(), state.view(torch.int64)

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, random_state: Tensor | None = None
    ) -> list[Tensor]:
        """The gradients of q, k and v, and then of the bias if it requires one."""
        q, k, v = (tensor.detach() for tensor in inputs)
        wanted = (*q.shape[:-3], q.shape[-2], q.shape[-3])
        if lse.shape != wanted:
            raise ValueError(f"the log-sum-exp must be {list(wanted)}, not {list(lse.shape)}")
        if self.scoring.dropout and random_state is None:
            raise ValueError("with dropout, the backward pass needs the random state that the forward pass returned")
        grad, out, lse = grad.detach(), out.detach(), lse.detach().float()
        with without_autocast(q):
            if not self._is_one_fused_pass(q, k, v):
                return self._by_recomputing(grad, (q, k, v), out, lse, random_state)
            fused = self._fused_packed if self.layout == "TND" else self._fused_batch
            shares = fused(grad, *training_operator.widened(q, k, v), v, out, lse)
            return [share[..., : like.shape[-1]] for share, like in zip(shares, inputs, strict=True)]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.layout == "TND":
            out, lse = engine.attend_packed(q, k, v, self.pattern, self.scoring, True)
        elif self.bias is None:
            out, lse = engine.attend_batch(q, k, v, "BSND", self.pattern.band, self.scoring, True)
        else:
            q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
            out, lse = engine.attend_masked(q, k, v, self.bias, self.pattern, self.scoring, True)
            out = out.transpose(1, 2)
        assert lse is not None
        return out, lse

    def _is_one_fused_pass(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether the gradient operator can take the given output and log-sum-exp as they are."""
        if self.bias is not None or self.scoring.dropout or self.scoring.alibi_slopes is not None:
            return False
        with torch.enable_grad():  # The operator's limits are narrower in training.
            if training_operator.fallback_reason(q.detach().requires_grad_(), k, v, self.layout, self.scoring):
                return False
        if self.layout == "TND":
            return not engine.plan_reason(self.pattern, self.scoring) and bool(plan(self.pattern).launches)
        return bool(q.numel() and k.numel())

    def _fused_packed(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        placed = placed_plan(self.pattern, len(q), None, q.device)
        no_dropout = [(out.new_empty(0), 0, 0, 0)] * len(placed.launches)
        return merged.gradients(placed, self.scoring, (q, k, v), grad, out, lse.T, torch.ones_like(lse.T), no_dropout)

    def _fused_batch(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
        band = self.pattern.band
        masked_rows, queries, unseen, keys = band.trim((0, q.shape[1], 0, k.shape[1]))
        q, grad, out = (tensor[:, masked_rows:] for tensor in (q, grad, out))
        row_max = lse[:, :, masked_rows:, None].repeat(1, 1, 1, STATISTICS_LANES)
        forward = training_operator.Forward(out, row_max, torch.ones_like(row_max), out.new_empty(0), 0, 0, 0)
        call = training_operator.Call("BSND", self.scoring, band.within(queries - masked_rows, keys - unseen))
        shares = call.backward(q, k[:, unseen:], v[:, unseen:], grad, forward)
        return [
            torch.nn.functional.pad(share, (0, 0, 0, 0, skipped, 0)) if skipped else share
            for share, skipped in zip(shares, (masked_rows, unseen, unseen), strict=True)
        ]

    @torch.enable_grad()
    def _by_recomputing(
        self, grad: Tensor, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, random_state: Tensor | None
    ) -> list[Tensor]:
        """Differentiates the merge, out = sum of share * own_out, in which share = exp(own_lse - lse)."""
        q, k, v = leaves = [tensor.requires_grad_() for tensor in inputs]
        passes = self
        if self.bias is not None and self.bias.requires_grad:
            leaves.append(self.bias.detach().requires_grad_())
            passes = self._replace(bias=leaves[-1])
        with generators.drawing_from(q.device, random_state if self.scoring.dropout else None):
            own_out, own_lse = passes._attend(q, k, v)
        without_dropout = passes._replace(scoring=self.scoring._replace(dropout=0.0))

        def attend(*tensors: Tensor) -> Tensor:
            return without_dropout._attend(*tensors)[0]

        own_lse = with_gradient(own_lse, q, k, self.scoring.scale, attend)
        with torch.no_grad():
            share = (own_lse - lse).exp().masked_fill(own_lse == math.inf, 0)
            lse_grad = share * (grad * (own_out.to(share.dtype) - out)).sum(-1).mT
            out_grad = (grad * share.mT[..., None]).to(grad.dtype)
        return list(torch.autograd.grad((own_out, own_lse), leaves, (out_grad, lse_grad)))


def with_gradient(lse: Tensor, q: Tensor, k: Tensor, scale: float, attend: Callable[..., Tensor]) -> Tensor:
    """Gives a gradient to the log-sum-exp of a fused operator. It costs nothing unless backward reaches it.

    `attend(q, k, v)` is the same attention without dropout, over BSND or TND tensors.
    """
    return lse if lse.requires_grad else _LogSumExp.apply(lse, q, k, scale, attend)


class _LogSumExp(torch.autograd.Function):
    """With weights P and gradient g, dq = scale * g * (P @ k) and dk = P.T @ (scale * g * q).

    The first is attention with the keys as its values, and the second is the gradient of those values.
    """

    @staticmethod
    def forward(ctx: Any, lse: Tensor, q: Tensor, k: Tensor, scale: float, attend: Callable[..., Tensor]) -> Tensor:
        ctx.scale, ctx.attend = scale, attend
        ctx.save_for_backward(q, k)
        return lse.clone()

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k = (tensor.detach() for tensor in saved)
        values, factor = k.detach().requires_grad_(), ctx.scale * grad.mT[..., None]
        with torch.enable_grad():
            mean_key = ctx.attend(q, k, values)
        (k_grad,) = torch.autograd.grad(mean_key, values, (factor * q).to(q.dtype))
        return None, (factor * mean_key).to(q.dtype), k_grad, None, None
