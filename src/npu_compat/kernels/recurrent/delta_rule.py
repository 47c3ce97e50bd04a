"""The gated delta rule, with one decay for each head or, as in Kimi Delta Attention, one for each key channel.

Each head has a state of [key width, value width]. `step` is the definition. `gated_delta_rule` computes the same in
chunks, as in "Gated Delta Networks: Improving Mamba2 with Delta Rule" (Yang, Kautz and Hatamizadeh, 2024).
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.kernels.precision import cast, without_autocast
from npu_compat.kernels.recurrent import checks, constants, delta_chunks
from npu_compat.kernels.recurrent.chunks import FORGET, Chunks, pairwise_decay, recomputed, state_dtype
from npu_compat.kernels.recurrent.norms import l2_norm


def step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """One token's output and the next state. The other tensors are [heads, 1, width], or [heads, 1, 1]."""
    state = state * log_decay.exp().mT
    update = (v - k @ state) * beta
    state = torch.addcmul(state, k.mT, update)
    return torch.baddbmm(update, q, state, beta=0, alpha=scale), state  # This is scale * q @ state, in one launch.


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    initial: Tensor | None = None,
    samples: Tensor | None = None,
    bounds: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, shaped like v, and the final states.

    q and k are [batch, tokens, key heads, key width], and v is [batch, tokens, heads, value width]. beta is
    [batch, tokens, heads]. So is `log_decay`, unless it has a last dimension of the key width. States are
    [rows or samples, heads, key width, value width]. `normalize` first scales q and k to unit length.
    """
    checks.require_layout("q", q, "batch", "tokens", "heads", "width")
    checks.require_layout("v", v, "batch", "tokens", "heads", "width")
    (batch, length, key_heads, key_width), (heads, width) = q.shape, v.shape[2:]
    checks.require_groups(heads, key_heads)
    checks.require_shape("k", k, q.shape)
    checks.require_shape("v", v, (batch, length, heads, width))
    checks.require_shape("g", log_decay, (batch, length, heads), (batch, length, heads, key_width))
    checks.require_shape("beta", beta, (batch, length, heads))
    state_shape = (checks.count_states(q, samples, bounds), heads, key_width, width)
    checks.require_shape("initial_state", initial, state_shape)

    dtype = state_dtype(q, v, beta)
    scale = key_width**-0.5 if scale is None else scale
    log_decay = log_decay if log_decay.dim() == 4 else log_decay[..., None]
    initial = None if initial is None else cast(initial, dtype)
    with without_autocast(q):
        if length == 1 and bounds is None:
            state = v.new_zeros(state_shape, dtype=dtype) if initial is None else initial
            return _decode(state, q, k, v, cast(log_decay, dtype), beta, scale, normalize)
        chunks = Chunks(length, samples, bounds, dtype)
        q, k = (chunks.split(l2_norm(each) if normalize else each, heads // key_heads) for each in (q, k))
        decayed = _decayed_products(q, k, chunks.split_log_decay(log_decay))
        out, final = delta_chunks.scan(
            chunks, scale, q, k, chunks.split(v), chunks.split(beta[..., None]), *decayed, initial
        )
        return chunks.join(out, batch, v.dtype), final.view(state_shape)


def _decode(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, scale: float, normalize: bool
) -> tuple[Tensor, Tensor]:
    """`step` for tensors of one token. One copy widens q and k, and repeats them for the heads that share them."""
    count, repeats = state.shape[:2].numel(), v.shape[2] // q.shape[2]
    both = torch.stack([q, k]).unsqueeze(4).expand(-1, -1, -1, -1, repeats, -1)
    both = both.to(state.dtype, memory_format=torch.contiguous_format).reshape(2, count, 1, -1)
    q, k = (l2_norm(both) if normalize else both).unbind()
    values, log_decay, beta = (each.reshape(count, 1, -1) for each in (v, log_decay, beta))
    out, after = step(state.flatten(0, 1), q, k, values, log_decay, beta, scale)
    return cast(out, v.dtype).view(v.shape), after.reshape(state.shape)


def _decayed_products(q: Tensor, k: Tensor, log_decay: Tensor) -> tuple[Tensor, ...]:
    """Within each chunk: q_i·k_j for j <= i and k_i·k_j for j < i, decayed from j to i; then each token's decay from
    the chunk's start, and to its end.
    """
    if log_decay.shape[-1] > 1:
        return recomputed(_decayed_by_channel, q, k, log_decay)
    decay = pairwise_decay(log_decay)
    return q @ k.mT * decay, (k @ k.mT * decay).tril(-1), log_decay.cumsum(1).exp(), decay[:, -1:].mT


def _decayed_by_channel(q: Tensor, k: Tensor, log_decay: Tensor) -> tuple[Tensor, ...]:
    """A decay for each channel must be applied to q and k before their product.

    Decaying q_i from the chunk's start and undoing that for k_j would overflow. So the chunk is halved again and again.
    Where i is in a block's second half and j in its first, both decay to the middle, and neither factor exceeds 1.
    """
    log_decay = log_decay.clamp(min=FORGET)
    size = q.shape[1]
    *to_middles, from_start, to_end = constants.on_device(q, q.dtype, _spans, size)
    qk = torch.diag_embed((q * k).sum(-1))
    kk = torch.zeros_like(qk)
    for span, crossing in zip(to_middles, constants.on_device(q, q.dtype, constants.halves, size), strict=True):
        to_middle = (span @ log_decay).exp()
        keys = k * to_middle
        qk = torch.addcmul(qk, (q * to_middle) @ keys.mT, crossing)
        kk = torch.addcmul(kk, keys @ keys.mT, crossing)
    return qk, kk, (from_start @ log_decay).exp(), (to_end @ log_decay).exp()


def _spans(device: torch.device, size: int) -> Tensor:
    """Row i marks the tokens whose decay lies between token i and a place.

    The places are the middle of its block at each level, the chunk's start, and the chunk's end.
    """
    place = torch.arange(size, dtype=torch.int32, device=device)
    apart, is_up_to = place[:, None] ^ place, place[:, None] >= place
    half_sizes = [2**level for level in range(size.bit_length() - 1)]
    to_middles = [(apart < half) & (is_up_to == ((place[:, None] & half) != 0)) for half in half_sizes]
    return torch.stack([*to_middles, is_up_to, ~is_up_to])
