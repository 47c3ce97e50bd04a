"""Transformer Engine's attention and rotary embedding for one sample, as its documentation defines them."""

import torch


def attention(q, k, v, mask_type="causal", window=None, bias=None, hidden=None, sinks=None):
    """q, k and v are [S, N, D], and the result is [S, N * D]."""
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qnd,knd->nqk", q, k) * q.shape[-1] ** -0.5 + (0 if bias is None else bias)
    own_key = torch.arange(len(q))[:, None] + (0 if mask_type.endswith("causal") else len(k) - len(q))
    ahead = torch.arange(len(k)) - own_key
    visible = ahead <= 0 if "causal" in mask_type else torch.ones_like(ahead, dtype=torch.bool)
    if window:
        visible = visible & (ahead >= -window[0]) & (ahead <= window[1])
    weights = scores.exp() * (visible if hidden is None else visible & ~hidden)
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("nqk,knd->qnd", weights / torch.where(total > 0, total, 1), v).flatten(1)


def rotated(x, positions, width=None, interleaved=False):
    """x is [S, N, D], of which the first `width` channels turn."""
    width = width or x.shape[-1]
    angles = positions[:, None, None] * 10000.0 ** -(torch.arange(0, width, 2).double() / width)
    first, second = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    pair = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1), x[..., width:]], -1)
