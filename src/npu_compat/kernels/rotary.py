"""Rotary position embedding.

The operator takes four dimensions in a few layouts. B is the batch, S the sequence, N the heads and D the width.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from npu_compat.ascend import chips
from npu_compat.kernels import announce_unfused, is_fusable
from npu_compat.kernels.gradients import needs_own_backward
from npu_compat.kernels.precision import cast, upcast
from npu_compat.torch_internals import backward

# From op-plugin's manual for npu_rotary_mul.
_MAX_WIDTH, _MAX_BATCH_OR_HEADS, _MAX_BATCH_HEADS_FOR_TABLE_GRADIENTS = 894, 999, 1024

Shape = Sequence[int]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of channels (a, b) becomes (-b, a)."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return join_pairs(-second, first, interleaved)


def join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], -1).flatten(-2) if interleaved else torch.cat([first, second], -1)


def full_width(table: Tensor, interleaved: bool) -> Tensor:
    """A table of [..., D / 2] as [..., 1, D], with one entry for each channel of every head."""
    return join_pairs(table, table, interleaved).unsqueeze(-2)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is [B, S, N, D], and the tables are [B or 1, S, D / 2]."""
    cos, sin = full_width(cos, interleaved), full_width(sin, interleaved)
    # The operator would round the tables to the dtype of x.
    dtype = x.dtype if x.dtype == cos.dtype == sin.dtype else torch.float32
    if (result := fused_rotary(x, cos, sin, interleaved=interleaved, dtype=dtype)) is not None:
        return cast(result, x.dtype)
    announce_unfused("npu_rotary_mul", x)
    wide = upcast(x)
    return (wide * cos + rotate_half(wide, interleaved) * sin).to(x.dtype)


def fused_rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool, dtype: torch.dtype) -> Tensor | None:
    """x * cos + rotate_half(x) * sin in `dtype`, or None if the operator does not take these tensors.

    The tables broadcast to x. If x is a transposed [B, S, N, D], so is the result, as it would be on CUDA.
    """
    if not (is_fusable(x) and is_fusable(cos) and is_fusable(sin)):
        return None
    return rotate(x, cos, sin, interleaved=interleaved, dtype=dtype, keeps_layout=True)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool, dtype: torch.dtype, keeps_layout: bool
) -> Tensor | None:
    """As `fused_rotary`, for a caller that knows the tensors to be plain and on a card.

    Without `keeps_layout` the result is contiguous, as that of a ``cat`` is, so its caller may go on to call ``view``.
    """
    shape, table = x.shape, cos.shape
    if not (_have_one_width(shape, table) and table == sin.shape and _has_operator(interleaved)):
        return None
    if len(table) < 4:
        x, cos, sin = (each[(None,) * (4 - each.dim())] for each in (x, cos, sin))
        result = rotate(x, cos, sin, interleaved=interleaved, dtype=dtype, keeps_layout=keeps_layout)
        return result if result is None or len(shape) == 4 else result.reshape(shape)
    length = shape[2]
    if not _is_heads_first(shape, table):
        return _sequence_first(x, cos, sin, interleaved, dtype)
    is_transposed = keeps_layout and x.stride(1) < x.stride(2)
    if not is_transposed and _takes_heads_first(shape, table, interleaved, dtype):
        return _launch(x, cos, sin, interleaved, dtype)
    if length > 1:  # With one position, a table is the same in both layouts.
        cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
    result = _sequence_first(x.transpose(1, 2), cos, sin, interleaved, dtype)
    if result is None:
        return None
    return result.transpose(1, 2) if is_transposed or length == 1 else result.transpose(1, 2).contiguous()


def rotate_members(first: Tensor, second: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor | None:
    """As `rotate`, for the first and the second members of the pairs in two tensors."""
    if first.shape != second.shape:
        return None
    return rotate(join_pairs(first, second, options["interleaved"]), cos, sin, **options)


def rotate_pairs(pairs: Tensor, cos: Tensor, sin: Tensor, *, dtype: torch.dtype) -> Tensor | None:
    """Interleaved rotation of [..., D / 2, 2], which is also the shape of the result. The tables are [..., D]."""
    if pairs.shape[-1] != 2:
        return None
    result = rotate(pairs.flatten(-2), cos, sin, interleaved=True, dtype=dtype, keeps_layout=False)
    return None if result is None else result.view(pairs.shape)


def multiply_pairs(rows: Tensor, cos: Tensor, sin: Tensor, *, dtype: torch.dtype) -> Tensor | None:
    """As `rotate_pairs`, for [..., D / 2, 1, 2]."""
    return rotate_pairs(rows.squeeze(-2), cos, sin, dtype=dtype) if rows.shape[-2] == 1 else None


def tables_from_halves(cos: Tensor, sin: Tensor, *, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Tables with one entry for each pair of channels, as tables with one for each channel."""
    return join_pairs(cos, cos, interleaved), join_pairs(sin, sin, interleaved)


def tables_from_complex(turns: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 tables that rotate interleaved pairs as a product with these complex numbers does."""
    parts = cast(torch.view_as_real(turns.resolve_conj()), torch.float32).movedim(-1, 0)
    cos, sin = join_pairs(parts, parts, interleaved=True).unbind(0)
    return cos, sin


def tables_from_matrices(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The tables that multiply each interleaved pair by its 2 x 2 matrix, which need not be a rotation."""
    if matrices.shape[-2:] != (2, 2):
        return matrices.new_empty(0), matrices.new_empty(0)  # `rotate` declines these.
    # The matrix [[a, b], [c, d]] makes (a x + b y, c x + d y) of (x, y). So cos is (a, d) and sin is (-b, c).
    both = torch.stack([matrices.diagonal(0, -2, -1), matrices.flatten(-2)[..., 1:3]])
    both[1, ..., 0].neg_()
    cos, sin = both.flatten(-2).unbind(0)
    return cos, sin


def _has_operator(interleaved: bool) -> bool:
    is_jit_compile_off = torch.compiler.is_compiling() or torch.npu.is_jit_compile_false()  # type: ignore[attr-defined]
    return is_jit_compile_off and (not interleaved or chips.takes("npu_rotary_mul", "rotary_mode"))


def direct_layout(shape: Shape, table: Shape, dtype: torch.dtype) -> Literal["BSND", "BNSD", "one position"] | None:
    """How the operator takes four-dimensional halves with no copy. One position needs only a transposed view."""
    if not _have_one_width(shape, table):
        return None
    if not _is_heads_first(shape, table):
        return "BSND" if _takes_sequence_first(shape, table, interleaved=False) else None
    batch, heads, length, width = shape
    if length == 1:
        return "one position" if _takes_sequence_first((batch, 1, heads, width), table, interleaved=False) else None
    return "BNSD" if _takes_heads_first(shape, table, False, dtype) else None


def _have_one_width(shape: Shape, table: Shape) -> bool:
    has_ranks = 1 <= len(table) <= len(shape) <= 4
    return has_ranks and table[-1] == shape[-1] <= _MAX_WIDTH and shape[-1] % 2 == 0 and 0 not in shape


def _is_heads_first(shape: Shape, table: Shape) -> bool:
    return shape[1] > 1 and table[1] == 1 and table[2] == shape[2]


def _takes_sequence_first(shape: Shape, table: Shape, interleaved: bool) -> bool:
    batch, length, heads, _ = shape
    if table[1] != length or table[2] != 1:
        return False
    if interleaved:
        return table[0] == 1 and batch * heads <= _MAX_BATCH_OR_HEADS
    return table[0] in (1, batch) and max(batch, heads) <= _MAX_BATCH_OR_HEADS


def _takes_heads_first(shape: Shape, table: Shape, interleaved: bool, dtype: torch.dtype) -> bool:
    batch, heads, length, width = shape
    # CANN's rope_rotate_half_tiling.cpp refuses BNSD if B x N > 8 x S, as in decoding, or if D / 2 is unaligned.
    if batch * heads > min(8 * length, _MAX_BATCH_OR_HEADS) or width // 2 * dtype.itemsize % 32:
        return False
    if table[0] == 1:
        return length > 1
    # With a table for each row, the backward operator also needs B < S (rope_half_grad_tiling.cpp).
    return not interleaved and table[0] == batch < length


def _sequence_first(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, dtype: torch.dtype) -> Tensor | None:
    batch, length, heads, width = shape = x.shape
    table = cos.shape
    is_bsnd = _takes_sequence_first(shape, table, interleaved)
    tables_learn = cos.requires_grad or sin.requires_grad
    if is_bsnd and not (tables_learn and batch * heads > _MAX_BATCH_HEADS_FOR_TABLE_GRADIENTS):
        return _launch(x, cos, sin, interleaved, dtype)
    # Otherwise, fold every dimension along which the table varies into the sequence.
    varying = 3 if table[2] > 1 else 2 if table[1] > 1 or length * heads > _MAX_BATCH_OR_HEADS else 1
    heads = math.prod(shape[varying:3])
    broadcasts = table[0] in (1, batch) and table[1] in (1, length) and table[2] in (1, shape[2])
    if heads > _MAX_BATCH_OR_HEADS or not broadcasts:
        return None
    cos, sin = (each.expand(*shape[:varying], *each.shape[varying:]).reshape(1, -1, 1, width) for each in (cos, sin))
    return _launch(x.reshape(1, -1, heads, width), cos, sin, interleaved, dtype).reshape(shape)


def _launch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, dtype: torch.dtype) -> Tensor:
    if not x.dtype is cos.dtype is sin.dtype is dtype:
        x, cos, sin = cast(x, dtype), cast(cos, dtype), cast(sin, dtype)
    mode = (
        ("interleave",) if interleaved else ()
    )  # Compat: torch < 2.7. Early builds of its torch_npu lack the argument.
    if needs_own_backward(x, cos, sin):
        return _Rotary.apply(x, cos, sin, mode)
    return torch.ops.npu.npu_rotary_mul(x, cos, sin, *mode)


class _Rotary(torch.autograd.Function):
    """torch_npu's own gradient formula keeps x, which only the gradients of the tables need."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, mode: tuple[str, ...]) -> Tensor:
        ctx.mode = mode
        ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)
        return torch.ops.npu.npu_rotary_mul(x, cos, sin, *mode)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, cos, sin = backward.saved_tensors(ctx)
        if not torch.is_grad_enabled():
            gradients = torch.ops.npu.npu_rotary_mul_backward(grad, grad if x is None else x, cos, sin, *ctx.mode)
            return (gradients[0], None, None, None) if x is None else (*gradients, None)
        interleaved = bool(ctx.mode)
        of_x = grad * cos - rotate_half(grad * sin, interleaved)
        if x is None:
            return of_x, None, None, None
        return of_x, *((grad * each).sum_to_size(cos.shape) for each in (x, rotate_half(x, interleaved))), None
