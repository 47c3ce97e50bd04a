"""The rotary position embedding, from a table of angles."""

from __future__ import annotations

import itertools

import numpy as np
import torch
from torch import Tensor, nn

from npu_compat.attention import host_copies
from npu_compat.attention.pattern import CACHED_PATTERNS
from npu_compat.attention.rows import to_card
from npu_compat.attention.tracing import never_traced
from npu_compat.kernels import announce_unfused
from npu_compat.kernels.precision import cast, upcast, without_autocast
from npu_compat.kernels.rotary import fused_rotary, join_pairs, rotate_half
from npu_compat.torch_internals import capture

from .context_parallel import own_positions


class RotaryPositionEmbedding(nn.Module):
    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: int | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base, self.interleaved = rotary_base, interleaved
        width = int(dim * min(rotary_percent, 1.0))
        self.register_buffer("inv_freq", rotary_base ** -(torch.arange(0, width, 2, device="cuda").float() / width))

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """The angles, as [S, 1, 1, D]."""
        positions = torch.arange(offset, offset + max_seq_len, device=self.inv_freq.device).to(self.inv_freq.dtype)
        if self.pretrained_max_position_embeddings is not None and self.seq_len_interpolation_factor is not None:
            stretch = max(self.seq_len_interpolation_factor, max_seq_len / self.pretrained_max_position_embeddings)
            positions = positions / stretch
        angles = positions[:, None, None, None] * self.inv_freq
        return join_pairs(angles, angles, self.interleaved)


@never_traced
def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotates the first D channels of `t` by the [S, 1, 1, D] angles.

    With `fused` the work is done in float32, and otherwise in the dtype of `t`, as in Transformer Engine.
    """
    if tensor_format not in ("sbhd", "bshd", "thd") or t.dim() != len(tensor_format):
        raise ValueError(
            f'tensor_format must be "sbhd", "bshd" or "thd", and fit {list(t.shape)}: got {tensor_format!r}'
        )
    if freqs.dim() != 4 or freqs.shape[-1] > t.shape[-1]:
        raise ValueError(f"freqs must be [S, 1, 1, D] with D up to {t.shape[-1]}, not {list(freqs.shape)}")
    if tensor_format == "thd":
        if cu_seqlens is None:
            raise ValueError('tensor_format "thd" needs cu_seqlens')
        bounds = host_copies.integers("cu_seqlens", cu_seqlens)
        _check_length(max((end - start for start, end in itertools.pairwise(bounds)), default=0), freqs)
        positions, samples = _packed_positions(bounds, len(t), cp_size, cp_rank, t.device)
        if start_positions is not None:
            positions = positions + start_positions.index_select(0, samples)
        return _rotated(t[None], freqs.index_select(0, positions).transpose(0, 1), interleaved, fused)[0]
    length = t.shape[tensor_format.index("s")]
    _check_length(length * cp_size, freqs)
    if cp_size == 1 and start_positions is None:
        angles = freqs[:length]
    else:
        positions = _packed_positions((0, length * cp_size), length, cp_size, cp_rank, t.device)[0][:, None]
        positions = positions if start_positions is None else positions + start_positions
        angles = freqs.index_select(0, positions.flatten()).view(length, -1, 1, freqs.shape[-1])
    return _rotated(t, angles if tensor_format == "sbhd" else angles.transpose(0, 1), interleaved, fused)


def _check_length(length: int, freqs: Tensor) -> None:
    if length > len(freqs):
        raise ValueError(f"a sample has {length} tokens, but freqs has angles for only {len(freqs)}")


@capture.cache(CACHED_PATTERNS)
def _packed_positions(
    bounds: tuple[int, ...], tokens: int, ranks: int, rank: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For each of this rank's tokens, its position and its sample. Padding after the last sample gets zeros."""
    lengths = np.diff(bounds)
    if not bounds or bounds[0] or (lengths < 0).any() or bounds[-1] > tokens * ranks:
        raise ValueError(f"cu_seqlens must rise from 0 to at most {tokens * ranks} tokens, but is {list(bounds)!r:.80}")
    table = np.zeros((2, tokens), np.int64)
    for sample, (start, end) in enumerate(itertools.pairwise(bounds)):
        table[0, start // ranks : end // ranks] = own_positions(end - start, ranks, rank)
        table[1, start // ranks : end // ranks] = sample
    return to_card(table[0], device), to_card(table[1], device)


def _rotated(t: Tensor, angles: Tensor, interleaved: bool, is_wide: bool) -> Tensor:
    width = angles.shape[-1]
    if width < t.shape[-1]:
        return torch.cat([_rotated(t[..., :width], angles, interleaved, is_wide), t[..., width:]], -1)
    dtype = torch.promote_types(t.dtype, torch.float32) if is_wide else t.dtype
    with without_autocast(t):
        angles = upcast(angles)
        cos, sin = cast(angles.cos(), dtype), cast(angles.sin(), dtype)
        result = fused_rotary(t, cos, sin, interleaved=interleaved, dtype=dtype)
        if result is None:
            announce_unfused("npu_rotary_mul", t)
            result = t * cos + rotate_half(t, interleaved) * sin
    return cast(result, t.dtype)
