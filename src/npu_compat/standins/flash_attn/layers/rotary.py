"""Rotary position embedding for queries and keys, apart or packed together."""

from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels.precision import without_autocast
from npu_compat.kernels.rotary import full_width, rotate_half

from ..ops.triton.rotary import _rotate_parts, _tables_for, apply_rotary

_ALL = slice(None)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotary embedding from ordinary operators. The tables are [S, width / 2] or [B, S, width / 2]."""
    turned, rest = x.tensor_split([2 * cos.shape[-1]], -1)
    turned = turned * full_width(cos, interleaved) + rotate_half(turned, interleaved) * full_width(sin, interleaved)
    return torch.cat([turned, rest], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first channels of [B, S, N, D], or of [T, N, D] with `cu_seqlens`. The tables are half as wide."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, in [B, S, 3, N, D] or, with `num_heads_q`, in [B, S, Nq + 2 * Nkv, D]."""
    places: tuple[Any, Any]
    other_heads = qkv.shape[2] - num_heads_q if qkv.dim() == 4 and num_heads_q else 0
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        places = 0, 1
    elif num_heads_q and other_heads > 0 and other_heads % 2 == 0:
        places = slice(num_heads_q), slice(num_heads_q, num_heads_q + other_heads // 2)
    else:
        raise ValueError(
            f"qkv must be [B, S, 3, N, D], or [B, S, Nq + 2 * Nkv, D], not {list(qkv.shape)} with {num_heads_q=}"
        )
    q = qkv[:, :, places[0]]
    q_tables = k_tables = _tables_for(q, cos, sin, seqlen_offsets)
    if cos_k is not None or sin_k is not None:
        k_tables = _tables_for(q, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, seqlen_offsets)
    parts = [((_ALL, _ALL, places[0]), *q_tables), ((_ALL, _ALL, places[1]), *k_tables)]
    return _rotate_parts(qkv, parts, interleaved, True)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in [B, S, 2, N, D]."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must be [B, S, 2, N, D], not {list(kv.shape)}")
    tables = _tables_for(kv[:, :, 0], cos, sin, seqlen_offsets)
    return _rotate_parts(kv, [((_ALL, _ALL, 0), *tables)], interleaved, True)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables and applies them in place. With `scale_base` it is xPos.

    Subclasses in other packages use the names with an underscore, so those are flash-attn's too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: Any = True,
        device: Any = None,
    ) -> None:
        super().__init__()
        # flash-attn 2.6 has `pos_idx_in_fp32` in the fifth place, and 2.8 has the device there.
        if not isinstance(pos_idx_in_fp32, bool):
            pos_idx_in_fp32, device = True, pos_idx_in_fp32 if device is None else device
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else (self._channels(device) + 0.4 * dim) / (1.4 * dim)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _channels(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** (self._channels(device) / self.dim)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        is_usable = table is not None and (table.device, table.dtype) == (device, dtype)
        if is_usable and seqlen <= self._seq_len_cached and not (self.training and table.is_inference()):
            return
        frequencies = self.inv_freq
        if self.pos_idx_in_fp32 and frequencies.dtype != torch.float32:
            frequencies = self._compute_inv_freq(device)  # A model cast to half precision has lost their low bits.
        positions = torch.arange(seqlen, dtype=frequencies.dtype, device=device)[:, None]
        with without_autocast(positions):
            angles = positions * frequencies.to(positions.device)
            cos, sin = angles.cos(), angles.sin()
            if self.scale is not None and self.scale_base is not None:
                growth = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (cos / growth).to(dtype), (sin / growth).to(dtype)
                cos, sin = cos * growth, sin * growth
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates packed qkv; or, given kv, q and kv. A tensor of offsets needs `max_seqlen` in the first call."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("a tensor for seqlen_offset needs max_seqlen, to size the tables")
        q_tables = self._cos_cached, self._sin_cached
        k_tables = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *q_tables, *k_tables, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *q_tables, self.interleaved, True, seqlen_offset)
        k_tables = q_tables if self.scale is None else k_tables
        return q, apply_rotary_emb_kv_(kv, *k_tables, self.interleaved, seqlen_offset)
