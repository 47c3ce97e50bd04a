"""flash-attn's forward and backward passes on their own. diffusers imports them whenever flash_attn is there."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.attention import batched, checks, operators

from ._attend import Options, attend_batch


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise NotImplementedError("flash_attn's separate passes take no dropout_p on the NPU. Use flash_attn_func.")


def _wrapped_flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(out, lse, probabilities, random state). The last two only mean something with dropout."""
    _refuse_dropout(dropout_p)
    options = Options(0.0, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    out, lse, probabilities = attend_batch(q, k, v, options, True)
    return out, lse, probabilities, q.new_zeros(2, dtype=torch.int64)


@torch.no_grad()
def _wrapped_flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills dq, dk and dv. `out` and `softmax_lse` may cover more keys than these, as in ring attention."""
    _refuse_dropout(dropout_p)
    window = (window_size_left, window_size_right)
    options = Options(0.0, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    q, k, v = checks.inputs(q, k, v, "BSND", keep_half=True)
    scoring = options.scoring(q, "BSND", len(q))
    if obstacle := operators.fallback_reason(q, k, v, "BSND", scoring) or (alibi_slopes is not None and "ALiBi"):
        raise NotImplementedError(
            f"flash_attn's separate backward pass is not there for {obstacle}. Use flash_attn_func."
        )
    options.announce_determinism(has_backward=True)
    if not softmax_lse.is_contiguous() and softmax_lse.mT.is_contiguous() and softmax_lse.shape == q.shape[:3]:
        softmax_lse = softmax_lse.mT  # diffusers hands back a transposed view, and flash-attn reads only its memory.
    batched.backward_into((dq, dk, dv), dout, (q, k, v), out, softmax_lse, options.band(), scoring)
    return (dout.float() * out).sum(-1).transpose(1, 2)
