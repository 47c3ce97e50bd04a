"""flash-attn's forward and backward passes on their own, from which ring attention is built.

In a backward pass, `out` and `softmax_lse` may cover more keys than the ones given.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_compat.attention import checks, host_copies
from npu_compat.attention.passes import Passes
from npu_compat.attention.pattern import Pattern, packed_samples, with_used_keys
from npu_compat.attention.tracing import never_traced

from ._attend import Boundaries, FlashOptions, attend_packed

_Forward = tuple[Tensor, Tensor, Tensor, Tensor]  # The output, the log-sum-exp, no probabilities, the random state.


@torch.no_grad()
def _forward(
    inputs: Sequence[Tensor], layout: str, pattern: Pattern, options: FlashOptions, with_softmax: bool
) -> _Forward:
    if with_softmax and options.dropout_p:
        raise NotImplementedError("flash_attn's separate passes take no return_softmax on the NPU: use flash_attn_func")
    passes, (q, k, v) = _passes(inputs, layout, pattern, options)
    out, lse, random_state = passes.forward(q, k, v)
    return out, lse, out.new_empty(0), random_state


def _passes(
    inputs: Sequence[Tensor], layout: str, pattern: Pattern, options: FlashOptions
) -> tuple[Passes, Sequence[Tensor]]:
    q, k, v = checks.inputs(inputs[0], inputs[1], inputs[2], layout, keep_half=True)
    samples = len(pattern.samples if layout == "TND" else q)
    return Passes(layout, pattern._replace(band=options.band()), options.scoring(q, layout, samples)), (q, k, v)


@torch.no_grad()
def _backward(
    given: Sequence[Tensor],
    into: Sequence[Tensor | None],
    layout: str,
    pattern: Pattern,
    options: FlashOptions,
    rng_state: Tensor | None,
) -> Tensor:
    dout, *inputs, out, lse = given
    passes, checked = _passes(inputs, layout, pattern, options)
    options.announce_determinism(has_backward=True)
    if lse.dim() == 3 and not lse.is_contiguous() and lse.mT.is_contiguous() and lse.shape == dout.shape[:3]:
        lse = lse.mT  # diffusers hands back a transposed view, and flash-attn reads only its memory.
    for target, gradient in zip(into, passes.backward(dout, checked, out, lse, rng_state), strict=True):
        if target is not None:
            target.copy_(gradient)
    return (dout.float() * out).sum(-1).mT


@never_traced
def _flash_attn_forward(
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
) -> _Forward:
    options = FlashOptions(
        dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    )
    return _forward((q, k, v), "BSND", Pattern(()), options, return_softmax)


@never_traced
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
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
    """Fills dq, dk and dv, and returns the sum of dout * out for each query."""
    window = (window_size_left, window_size_right)
    options = FlashOptions(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    return _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), "BSND", Pattern(()), options, rng_state)


@never_traced
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> _Forward:
    options = FlashOptions(
        dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    )
    boundaries = Boundaries(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        if dropout_p or leftpad_k is not None:
            raise NotImplementedError("block_table goes with neither dropout_p nor leftpad_k in this pass")
        if seqused_k is not None:
            boundaries = boundaries._replace(k=torch.nn.functional.pad(seqused_k.cumsum(0), (1, 0)))
        with torch.no_grad():
            out, lse, nothing = attend_packed(q, k, v, boundaries, options, True, block_table)
        return out, lse, nothing, torch.zeros(2, dtype=torch.int64, device="cpu")
    samples = packed_samples(*boundaries.read(), len(q), len(k), boundaries.names)
    if seqused_k is not None or leftpad_k is not None:
        every = [k_end - k_start for _, _, k_start, k_end in samples]
        used = host_copies.integers("seqused_k", every if seqused_k is None else seqused_k)
        skipped = None if leftpad_k is None else host_copies.integers("leftpad_k", leftpad_k)
        samples = with_used_keys(samples, used, skipped, "seqused_k, less leftpad_k,")
    return _forward((q, k, v), "TND", Pattern(samples), options, return_softmax)


@never_traced
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    window = (window_size_left, window_size_right)
    options = FlashOptions(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    boundaries = Boundaries(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    pattern = Pattern(packed_samples(*boundaries.read(), len(q), len(k), boundaries.names))
    return _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), "TND", pattern, options, rng_state)
