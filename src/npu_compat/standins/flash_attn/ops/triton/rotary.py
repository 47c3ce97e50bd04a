"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from npu_compat.attention.tracing import traced_only_in_one_graph
from npu_compat.kernels.precision import without_autocast
from npu_compat.kernels.rotary import rotated

# Where in a tensor some [B, S, N, D] or [T, N, D] heads are, then their cosines and sines as [B or 1, S, width / 2].
_Part = tuple[Any, Tensor, Tensor]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first channels of [B, S, N, D], or of [T, N, D] with `cu_seqlens`. The tables are half as wide."""
    cos, sin = _tables_for(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    return _rotate_parts(x, [(..., cos, -sin if conjugate else sin)], interleaved, inplace)


def _tables_for(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The row of each table for each token of x, found without a read from the card."""
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x must be [B, S, N, D], or [T, N, D] with cu_seqlens, not {list(x.shape)}")
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must both be [positions, at most {x.shape[-1] // 2}], "
            f"not {list(cos.shape)} and {list(sin.shape)}"
        )
    batch, length = x.shape[:2] if cu_seqlens is None else (len(cu_seqlens) - 1, max_seqlen)
    if isinstance(offsets, Tensor) and offsets.shape != (batch,):
        raise ValueError(f"seqlen_offsets must be an int or have shape [{batch}], not {list(offsets.shape)}")
    first = 0 if isinstance(offsets, Tensor) else offsets
    if isinstance(length, int) and not 0 <= first <= len(cos) - length:
        raise ValueError(f"cos and sin have {len(cos)} positions, not the {length} from seqlen_offsets {first} on")
    cos, sin = cos.detach(), sin.detach()
    if cu_seqlens is not None:
        token = torch.arange(len(x), dtype=cu_seqlens.dtype, device=x.device)
        sample = torch.searchsorted(cu_seqlens[1:-1].contiguous(), token, right=True) if batch > 1 else token * 0
        positions = token + (offsets - cu_seqlens[:-1]).index_select(0, sample)
        positions = positions.masked_fill(token >= cu_seqlens[-1], len(cos))[None]
    elif isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    else:
        return cos[None, first : first + x.shape[1]], sin[None, first : first + x.shape[1]]
    # As in flash-attn, a token beyond the tables is not rotated.
    rows, is_beyond = positions.clamp(0, len(cos) - 1), (positions >= len(cos))[..., None]
    return cos[rows].masked_fill(is_beyond, 1), sin[rows].masked_fill(is_beyond, 0)


@traced_only_in_one_graph
def _rotate_parts(x: Tensor, parts: list[_Part], interleaved: bool, inplace: bool) -> Tensor:
    if not torch.compiler.is_compiling():
        return _Rotation.apply(x, parts, interleaved, inplace)
    out = x.clone()  # A compiler must see every write, so autograd follows this one.
    with without_autocast(x):
        for where, cos, sin in parts:
            heads = x[where][..., : 2 * cos.shape[-1]]
            turned = rotated(heads if heads.dim() == 4 else heads[None], cos, sin, interleaved)
            out[where][..., : 2 * cos.shape[-1]] = turned.view(heads.shape)
    return x.copy_(out) if inplace else out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: list[_Part], interleaved: bool, inplace: bool) -> Tensor:
        ctx.parts, ctx.interleaved = parts, interleaved
        with without_autocast(x):
            where, cos, sin = parts[0]
            if where is ... and not inplace and 2 * cos.shape[-1] == x.shape[-1]:
                return rotated(x if x.dim() == 4 else x[None], cos, sin, interleaved).view(x.shape).detach()
            # Like flash-attn's kernel, write unseen by autograd: q and kv are often views of one tensor.
            out = x.data if inplace else x.clone()
            for where, cos, sin in parts:
                heads = out[where][..., : 2 * cos.shape[-1]]
                heads = heads if heads.dim() == 4 else heads[None]
                heads.copy_(rotated(heads, cos, sin, interleaved))
        return x if inplace else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        back = [(where, cos, -sin) for where, cos, sin in ctx.parts]
        return _Rotation.apply(grad, back, ctx.interleaved, False), None, None, None
