"""The kernels of `aten_operators`. Each has its operator's name, less the underscore, and CUDA's conventions.

The flash operators align a causal mask at the last key. Their log-sum-exp is [B, N, S], or [N, T] when packed.
The efficient ones align it at the first key by default. Theirs is [B or samples, N, S], padded to a multiple of 32.
The cuDNN ones are the efficient ones without that padding.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from npu_compat.attention import checks, host_copies, in_graph, top_left
from npu_compat.attention.pages import Pages
from npu_compat.attention.passes import Passes
from npu_compat.attention.pattern import UNBOUNDED, Band, Pattern, Sample, packed_samples, with_used_keys
from npu_compat.attention.rows import numbers, to_card

_NAMES = ("query", "key", "value")
_LSE_ALIGNMENT = 32
_NO_MASK, _FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = range(3)  # The values of custom_mask_type.
# Compat: torch < 2.7. Its flash operators return a seed and an offset, where later ones return both in one tensor.
_FLASH_STATE_IS_TWO_SCALARS = torch.ops.aten._flash_attention_forward.default._schema.returns[2].name == "philox_seed"


def _swapped(*tensors: Tensor) -> list[Tensor]:
    """BNSD as BSND, or the reverse."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _samples(q: Tensor, k: Tensor, cu_q: Tensor, cu_k: Tensor | None, used: Tensor | None) -> tuple[Sample, ...]:
    bounds = host_copies.integers("cum_seq_q", cu_q), host_copies.integers("cum_seq_k", cu_k)
    samples = packed_samples(*bounds, len(q), len(k), ("cum_seq_q", "cum_seq_k"))
    return samples if used is None else with_used_keys(samples, host_copies.integers("seqused_k", used))


def _passes(
    inputs: Sequence[Tensor],
    pattern: Pattern,
    dropout: float,
    scale: float | None,
    bias: Any = None,
    slopes: Any = None,
) -> Passes:
    q, k, v = inputs
    layout = "TND" if q.dim() == 3 else "BSND"
    checks.inputs(q, k, v, layout, _NAMES)
    samples = len(pattern.samples if layout == "TND" else q)
    scoring = checks.scoring(q, layout, samples, scale=scale, dropout=dropout, alibi_slopes=slopes)
    return Passes(layout, pattern, scoring, None if bias is None else checks.mask(bias, *_swapped(q, k)))


def _flash_band(is_causal: bool, left: int | None, right: int | None) -> Band:
    return checks.band(is_causal, [UNBOUNDED if size is None else max(size, UNBOUNDED) for size in (left, right)])


def flash_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    if return_debug_mask and dropout:
        raise NotImplementedError("the NPU's attention does not return the weights that return_debug_mask asks for")
    band = _flash_band(is_causal, window_size_left, window_size_right)
    if seqused_k is None and in_graph.must_follow(cu_q, cu_k) and not dropout:
        assert cu_q is not None and cu_k is not None
        scoring = checks.scoring(q, "TND", len(cu_q) - 1, scale=scale, alibi_slopes=alibi_slopes)
        out, lse = in_graph.attend_packed(*checks.inputs(q, k, v, "TND", _NAMES), cu_q, cu_k, band, scoring, True)
        assert lse is not None
        return _flash_results(out.contiguous(), lse.contiguous(), torch.zeros(2, dtype=torch.int64, device="cpu"))
    samples: tuple[Sample, ...] = ()
    if cu_q is not None and block_table is not None:
        used = host_copies.integers("seqused_k", seqused_k)
        bounds = host_copies.integers("cum_seq_q", cu_q), tuple(itertools.accumulate(used, initial=0))
        samples = packed_samples(*bounds, len(q), sum(used), ("cum_seq_q", "seqused_k"))
        pages = Pages(block_table, k, used, "seqused_k")
        samples = tuple((*sample[:2], *keys) for sample, keys in zip(samples, pages.gathered_ranges, strict=True))
        k, v = pages.gathered(k), pages.gathered(v)
    elif cu_q is not None:
        samples = _samples(q, k, cu_q, cu_k, seqused_k)
    elif seqused_k is not None or block_table is not None:
        raise ValueError("seqused_k and block_table need cum_seq_q")
    checks.inputs(q, k, v, "BSND" if cu_q is None else "TND", _NAMES)
    passes = _passes((q, k, v), Pattern(samples, band), dropout, scale, slopes=alibi_slopes)
    return _flash_results(*passes.forward(q, k, v))


def _flash_results(out: Tensor, lse: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    if _FLASH_STATE_IS_TWO_SCALARS:
        return out, lse, state[0].clone(), state[1].clone(), out.new_empty(0)
    return out, lse, state.view(torch.uint64), state.new_zeros((), dtype=torch.uint64), out.new_empty(0)


def flash_attention_forward_no_dropout_inplace(out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result, lse, *_ = flash_attention_forward(*args, **kwargs)
    out.copy_(result)
    return lse


def flash_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    random_state: Tensor,
    offset: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    samples = _samples(q, k, cu_q, cu_k, None) if cu_q is not None and q.dim() == 3 else ()
    passes = _passes(
        (q, k, v), Pattern(samples, _flash_band(is_causal, window_size_left, window_size_right)), dropout, scale
    )
    if dropout and _FLASH_STATE_IS_TWO_SCALARS:
        random_state = torch.stack([random_state, offset])
    return tuple(passes.backward(grad, (q, k, v), out, lse, random_state))


def scaled_dot_product_flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    q, k, v = _swapped(*checks.inputs(q, k, v, "BNSD", _NAMES))
    lengths = q.shape[1], k.shape[1]
    out, lse, *rest = flash_attention_forward(
        q, k, v, None, None, *lengths, dropout, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


def scaled_dot_product_flash_attention_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """The arguments are those of `flash_attention_backward`, of which the first five are BNSD."""
    return tuple(_swapped(*flash_attention_backward(*_swapped(*args[:5]), *args[5:], scale=scale)))  # type: ignore[arg-type]


class _Efficient:
    """One call of the efficient operator. Its inputs are BSND, with a batch of 1 when they are packed."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        bias: Tensor | None,
        boundaries: tuple[Any, Any, Any],
        dropout: float,
        mask_type: int,
        scale: float | None,
        window: int | None,
    ) -> None:
        q, k, v = checks.inputs(inputs[0], inputs[1], inputs[2], "BSND", _NAMES)
        if mask_type not in range(3) or (window and mask_type == _NO_MASK):
            raise ValueError(f"custom_mask_type must be 0, 1 or 2, and not 0 with a window, but is {mask_type}")
        band = Band(window - 1 if window else UNBOUNDED, UNBOUNDED if mask_type == _NO_MASK else 0)
        self._keys, self._lengths, pattern = k.shape[1], None, Pattern((), band)
        if boundaries[0] is not None:
            if len(q) != 1 or bias is not None:
                raise NotImplementedError("with cu_seqlens_q, the batch must be 1, and the NPU takes no bias")
            q, k, v = q[0], k[0], v[0]
            samples = _samples(q, k, *boundaries)
            self._lengths = [q_end - q_start for q_start, q_end, _, _ in samples]
            pattern = top_left.of_samples(samples, band.left) if mask_type == _FROM_TOP_LEFT else Pattern(samples, band)
        elif mask_type == _FROM_TOP_LEFT:
            keys, band = top_left.of_batch(q.shape[1], k.shape[1])
            if window and band.right:
                raise NotImplementedError("the NPU takes no top-left window where there are more queries than keys")
            pattern = Pattern((), band._replace(left=pattern.band.left))
            k, v, bias = k[:, :keys], v[:, :keys], None if bias is None else bias[..., :keys]
        self.inputs, self.passes = (q, k, v), _passes((q, k, v), pattern, dropout, scale, bias)
        self.longest = q.shape[1] if self._lengths is None else max(self._lengths, default=0)

    def _lse_places(self, lengths: list[int], width: int, device: torch.device) -> Tensor:
        """Where each packed query stands when every sample takes `width` places."""
        return to_card(numbers([range(n * width, n * width + size) for n, size in enumerate(lengths)]), device).long()

    def forward(self, with_lse: bool) -> tuple[Tensor, ...]:
        out, lse, state = self.passes.forward(*self.inputs)
        width = self.longest + -self.longest % _LSE_ALIGNMENT
        lse = lse.masked_fill(lse == math.inf, 0)  # This is CUDA's value for a fully masked row.
        if self._lengths is None:
            lse = pad(lse, (0, width - self.longest), value=math.inf)
        else:
            places, padded = self._lse_places(self._lengths, width, lse.device), (len(self._lengths), width)
            lse = lse.new_full((len(lse), math.prod(padded)), math.inf).index_copy(1, places, lse[:, : len(places)])
            out, lse = out[None], lse.unflatten(1, padded).transpose(0, 1)
        seed, offset = (number.clone() for number in state)
        return out, lse[..., : width * with_lse].contiguous(), seed, offset

    def backward(self, grad: Tensor, out: Tensor, lse: Tensor, seed: Tensor, offset: Tensor) -> list[Tensor]:
        if lse.shape[-1] < self.longest:
            raise ValueError("the backward pass needs the log-sum-exp: pass compute_log_sumexp=True to the forward one")
        state = torch.stack([seed, offset]) if self.passes.scoring.dropout else None
        if self._lengths is not None:
            places = self._lse_places(self._lengths, lse.shape[-1], lse.device)
            lse = pad(lse.transpose(0, 1).flatten(1).index_select(1, places), (0, grad.shape[1] - len(places)))
            return [each[None] for each in self.passes.backward(grad[0], self.inputs, out[0], lse, state)]
        dq, dk, dv, *dbias = self.passes.backward(grad, self.inputs, out, lse[..., : self.longest], state)
        unseen = self._keys - dk.shape[1]
        if unseen:
            dk, dv = (pad(each, (0, 0, 0, 0, 0, unseen)) for each in (dk, dv))
            dbias = [each if each.shape[-1] == 1 else pad(each, (0, unseen)) for each in dbias]
        return [dq, dk, dv, *dbias]


def efficient_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int | None,
    max_k: int | None,
    dropout: float,
    mask_type: int,
    with_lse: bool = False,
    *,
    scale: float | None = None,
    seqlen_k: Tensor | None = None,
    window_size: int | None = None,
) -> tuple[Any, ...]:
    call = _Efficient((q, k, v), bias, (cu_q, cu_k, seqlen_k), dropout, mask_type, scale, window_size)
    return *call.forward(with_lse), call.longest, k.shape[1] if cu_q is None or max_k is None else max_k


def efficient_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    lse: Tensor,
    dropout: float,
    seed: Tensor,
    offset: Tensor,
    mask_type: int,
    bias_requires_grad: bool,
    *,
    scale: float | None = None,
    window_size: int | None = None,
    **tuning: Any,
) -> tuple[Tensor | None, ...]:
    call = _Efficient((q, k, v), bias, (cu_q, cu_k, None), dropout, mask_type, scale, window_size)
    if call.passes.bias is not None:
        call.passes = call.passes._replace(bias=call.passes.bias.detach().requires_grad_(bias_requires_grad))
    dq, dk, dv, *dbias = call.backward(grad, out, lse, seed, offset)
    return dq, dk, dv, dbias[0].view(bias.shape) if dbias and bias is not None else None


def scaled_dot_product_efficient_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    with_lse: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    inputs = _swapped(*checks.inputs(q, k, v, "BNSD", _NAMES))
    out, *rest = _Efficient(inputs, bias, (None, None, None), dropout, int(is_causal), scale, None).forward(with_lse)
    return out.transpose(1, 2), *rest


def scaled_dot_product_efficient_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    grad, q, k, v, out = _swapped(grad, q, k, v, out)
    *gradients, dbias = efficient_attention_backward(
        grad, q, k, v, bias, out, None, None, 0, 0, lse, dropout, seed, offset, int(is_causal), wanted[3], scale=scale
    )
    return *_swapped(*gradients), dbias  # type: ignore[arg-type]


@functools.cache
def _cudnn_lse_has_four_dimensions() -> bool:
    # Compat: torch < 2.10. In 2.8 it is [B, N, S], and later [B, N, S, 1].
    q = torch.empty(1, 1, 1, 8, device="meta")
    return bool(torch.ops.aten._scaled_dot_product_cudnn_attention(q, q, q, None, True)[1].dim() == 4)


def scaled_dot_product_cudnn_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    with_lse: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    out, lse, *state = scaled_dot_product_efficient_attention(q, k, v, bias, True, dropout, is_causal, scale=scale)
    queries, keys = q.shape[2], k.shape[2]
    lse = lse[..., :queries].contiguous()
    return out, lse[..., None] if _cudnn_lse_has_four_dimensions() else lse, None, None, queries, keys, *state, None


def scaled_dot_product_cudnn_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    wanted = (True, True, True, False)  # cuDNN gives the bias no gradient.
    return scaled_dot_product_efficient_attention_backward(
        grad, q, k, v, bias, out, lse.flatten(2), seed, offset, dropout, wanted, is_causal, scale=scale
    )[:3]
