"""The calls of ``scaled_dot_product_attention`` that torch_npu refuses, gets wrong, or runs with a score matrix."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from npu_compat.ascend import chips, limits
from npu_compat.attention import checks, dense_masks, engine, host_copies, top_left
from npu_compat.attention.key_ranges import Shape
from npu_compat.attention.pattern import FULL, Pattern
from npu_compat.attention.scoring import Scoring, needs_gradient
from npu_compat.core import routes
from npu_compat.core.versions import release_of
from npu_compat.patches.attention import sdpa_native, sdpa_sharded
from npu_compat.torch_internals.modes import can_read_values, is_transformed

# A mask of the keys alone is repeated for each query up to this many bytes. Beyond that, one read is cheaper.
_REPEATED_MASK_BYTES = 1 << 22
# Compat: torch < 2.13. Only from then on does torch_npu pass inner_precise=2, if there is more than one query.
# https://github.com/Ascend/op-plugin/blob/517f2e7/op_plugin/ops/opapi/ScaledDotProductAttentionKernelNpuOpApi.cpp#L145
_FIRST_TO_ZERO_MASKED_ROWS = (2, 13)
_TOP_LEFT_CAUSAL_MODE = 2  # From npu_fusion_attention's manual.


class SdpaOptions(NamedTuple):
    dropout: float
    is_causal: bool
    scale: float


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    _check(q, k, v, mask, dropout)
    options = SdpaOptions(dropout, is_causal, max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if sdpa_sharded.takes(q, k, v):
        return sdpa_sharded.attend(q, k, v, mask, *options)
    batch, heads, groups = _leading_sizes(q, k, v)
    result_shape = (*batch, heads, q.shape[-2], v.shape[-1])[-max(q.dim(), k.dim(), v.dim()) :]
    if mask is not None:
        mask = _four_dimensional(mask, batch, (heads, q.shape[-2], k.shape[-2]))
    q, k, v = (_batched(tensor, batch, count) for tensor, count in ((q, heads), (k, groups), (v, groups)))
    if heads == groups > limits.ATTENTION_HEADS and (
        mask is None or len(mask) == len(q) == 1 or mask.shape[:2] == (1, 1)
    ):
        # As in [batch * heads, S, D] inputs, there are too many heads for the operator, so each becomes a row.
        q, k, v = (tensor.flatten(0, 1)[:, None] for tensor in (q, k, v))
        mask = None if mask is None else mask.flatten(0, 1)[:, None]
    out = _route(q, k, v, mask, options)
    return out if out.shape == result_shape else out.reshape(result_shape)


def _route(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: SdpaOptions) -> Tensor:
    """For BNSD inputs."""
    is_empty = not (q.numel() and k.numel() and v.numel())
    if is_empty or q.dtype == torch.float64 or options.dropout == 1 or sdpa_native.wants_math(q, k, v):
        return _math(q, k, v, mask, options)
    if is_transformed():
        why = "the fused attention operator does not support torch.func or forward-mode AD, so sdpa builds its scores."
        routes.fallback("unfused", "attention: torch.func", why)
        return _math(q, k, v, mask, options)
    if mask is None or (mask.dtype == torch.bool and not _is_large_when_repeated(mask, q)):
        return _under_booleans(q, k, v, mask, options)
    if not can_read_values(q, k, v, mask):
        return (_under_booleans if mask.dtype == torch.bool else _math)(q, k, v, mask, options)
    if needs_gradient(mask):
        return _under_bias(q, k, v, mask, options)
    found = dense_masks.recognise(mask, Shape(len(q), q.shape[2], k.shape[2]))
    if not found.only_hides:
        return _under_bias(q, k, v, mask, options)
    if found.has_finite_masked_rows and not options.is_causal:
        visible, is_level = host_copies.once(mask, _highest_of_each_row)
        return _under_booleans(q.masked_fill(is_level, 0), k, v, visible, options)
    if found.prepared is not None and not options.is_causal:
        out, _ = found.prepared.attend(*checks.inputs(q, k, v, "BNSD"), Scoring(options.scale, options.dropout))
        return in_order_of(q, out.transpose(1, 2))
    visible = mask if found.visible is None else found.visible
    return _under_booleans(q, k, v, visible, options, found.has_fully_masked_rows or options.is_causal)


def _is_large_when_repeated(mask: Tensor, q: Tensor) -> bool:
    is_of_keys_alone = mask.shape[1:3] == (1, 1) and q.shape[2] > 1
    # Comparing a traced size would tie the compiled graph to it.
    return is_of_keys_alone and can_read_values(mask) and mask.numel() * q.shape[2] > _REPEATED_MASK_BYTES


def _highest_of_each_row(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The keys that take the weight, and the rows in which they weigh the same.

    In a row that is all the dtype's minimum, float32 rounds the scores away. float16's minimum is too small for that.
    """
    highest = mask.amax(-1, keepdim=True)
    return (mask == highest) & (highest > -math.inf), highest < torch.finfo(torch.float16).min


def _under_booleans(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, options: SdpaOptions, may_hide_rows: bool = True
) -> Tensor:
    """Reshapes the call until torch_npu's own kernel is right. Nothing is read or kept, so it can be traced."""
    (batch, heads, queries, size), keys, value_size = q.shape, k.shape[2], v.shape[3]
    if (
        not chips.has_fused_operators()
        or heads > limits.ATTENTION_HEADS
        or max(size, value_size) > limits.SDPA_HEAD_SIZE
    ):
        return (_on_engine if can_read_values(q, k, v, visible) else _math)(q, k, v, visible, options)
    # Zeros in q and k add nothing to a score, and those in v only add channels to the output.
    alignment = limits.SDPA_FLOAT32_ALIGNMENT if q.element_size() > 2 else 1
    wide_value_size = value_size + -value_size % alignment
    wide_size = max(size + -size % alignment, wide_value_size)
    q, k, v = _widened(q, wide_size), _widened(k, wide_size), _widened(v, wide_value_size)
    if visible is None:
        out = _native(q, k, v, None, options)
    else:
        if options.is_causal:
            visible = visible & _causal(queries, keys, q.device)
        leading = (batch, heads) if visible.shape[1] > 1 else visible.shape[:2]
        out = _native(q, k, v, visible.expand(*leading, queries, keys), options._replace(is_causal=False))
        if may_hide_rows and not (queries > 1 and _native_zeroes_masked_rows()):
            out = out.masked_fill(~visible.any(-1, keepdim=True), 0)
    return out if wide_value_size == value_size else out[..., :value_size].contiguous()


def _native(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, options: SdpaOptions) -> Tensor:
    if type(q) is Tensor or hasattr(torch.ops.npu, "npu_fusion_attention_v3"):
        return sdpa_native.attend(
            q, k, v, visible, options.dropout, options.is_causal, scale=options.scale, enable_gqa=True
        )
    # Compat: torch < 2.10. Its torch_npu builds the mask by calling CANN directly, which crashes on fake tensors.
    hidden, mode = None if visible is None else ~visible, 0
    if options.is_causal:
        size = limits.COMPRESSED_MASK_SIZE
        hidden, mode = ~_causal(size, size, q.device), _TOP_LEFT_CAUSAL_MODE
    named = {"atten_mask": hidden, "sparse_mode": mode, "scale": options.scale, "keep_prob": 1 - options.dropout}
    return torch.ops.npu.npu_fusion_attention(q, k, v, q.shape[1], "BNSD", **named)[0]


def _widened(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else pad(tensor, (0, size - tensor.shape[-1]))


@functools.cache
def _native_zeroes_masked_rows() -> bool:
    return release_of(sys.modules["torch_npu"].__version__) >= _FIRST_TO_ZERO_MASKED_ROWS


def _under_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, options: SdpaOptions) -> Tensor:
    (queries, size), keys = q.shape[2:], k.shape[2]
    if queries * keys > 2 * size * (queries + keys):
        return _on_engine(q, k, v, bias, options)
    # Scores of up to twice the size of q and k are cheaper to keep than to compute again in chunks.
    why = "there is no fused attention operator for an additive bias, so ordinary operators do its work."
    routes.fallback("unfused", "attention: a bias on short sequences", why)
    return _math(q, k, v, bias, options)


def _on_engine(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: SdpaOptions) -> Tensor:
    band, scoring = FULL, Scoring(options.scale, options.dropout)
    if options.is_causal:
        keys, band = top_left.of_batch(q.shape[2], k.shape[2])
        k, v, mask = k[:, :, :keys], v[:, :, :keys], None if mask is None else mask[..., :keys]
    if mask is None:
        return engine.attend_batch(q, k, v, "BNSD", band, scoring)[0]
    return engine.attend_masked(q, k, v, mask, Pattern((), band), scoring)[0]


def _math(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: SdpaOptions) -> Tensor:
    """torch's own formula, with the whole score matrix."""
    if options.is_causal:
        causal = _causal(q.shape[2], k.shape[2], q.device)
        mask = causal if mask is None else engine.masked_by(mask, causal)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
    k, v = _with_heads(k, q.shape[1]), _with_heads(v, q.shape[1])
    return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, mask, options.dropout, scale=options.scale)[0]


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeats each head. torch_npu's ``repeat_interleave`` would drop the tangent of forward-mode AD."""
    # https://github.com/Ascend/op-plugin/blob/517f2e7/op_plugin/config/derivatives.yaml#L274
    if tensor.shape[-3] == heads:
        return tensor
    *batch, groups, length, size = tensor.shape
    return tensor.unsqueeze(-3).expand(*batch, groups, heads // groups, length, size).flatten(-4, -3)


def _causal(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.arange(keys, device=device) <= torch.arange(queries, device=device)[:, None]


def in_order_of(q: Tensor, out: Tensor) -> Tensor:
    """A BNSD output that lies in memory as the query does, so that the caller's ``view`` works as on CUDA."""
    return out.contiguous() if q.stride(1) >= q.stride(2) else out.transpose(1, 2).contiguous().transpose(1, 2)


def cast_once(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if needs_gradient(mask) or not can_read_values(mask):
        return mask.to(dtype)
    return host_copies.once(_unexpanded(mask), Tensor.to, dtype).expand(mask.shape)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> None:
    """torch raises a RuntimeError for each of these."""
    given = {"query": q, "key": k, "value": v} | ({} if mask is None else {"attn_mask": mask})

    def require(holds: object, rule: str, shown: str) -> None:
        if not holds:
            found = ", ".join(f"{name}.{shown} is {getattr(tensor, shown)}" for name, tensor in given.items())
            raise RuntimeError(f"scaled_dot_product_attention: {rule}, but {found}")

    require(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype", "dtype")
    require(q.is_floating_point(), "query must have a floating-point dtype", "dtype")
    require(all(tensor.device == q.device for tensor in given.values()), "all must be on the same device", "device")
    require(min(q.dim(), k.dim(), v.dim()) >= 2, "query, key and value need at least 2 dimensions", "shape")
    require(q.shape[-1] == k.shape[-1], "query and key must have the same head size", "shape")
    require(k.shape[-2] == v.shape[-2], "key and value must have the same length", "shape")
    is_mask = mask is None or mask.dtype in (torch.bool, torch.float32, q.dtype)
    require(is_mask, "attn_mask must be bool, float32 or of the query's dtype", "dtype")
    if not 0 <= dropout <= 1:
        raise RuntimeError(f"scaled_dot_product_attention: dropout_p must be between 0 and 1, not {dropout}")


def _leading_sizes(q: Tensor, k: Tensor, v: Tensor) -> tuple[tuple[int, ...], int, int]:
    """The broadcast dimensions before the heads, the number of query heads, and that of key and value heads."""
    heads, key_heads, value_heads = (tensor.shape[-3] if tensor.dim() > 2 else 1 for tensor in (q, k, v))
    groups = math.lcm(key_heads, value_heads) if key_heads != value_heads else key_heads
    heads = groups if heads == 1 else heads
    if heads != groups and (not groups or heads % groups):
        raise RuntimeError(
            f"scaled_dot_product_attention: the {key_heads} heads of key and the {value_heads} of value must divide "
            f"the {heads} heads of query"
        )
    batch: Any = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    return tuple(batch), heads, groups


def _batched(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    if len(batch) == 1 and tensor.shape[:-2] == (*batch, heads):
        return tensor
    if tensor.dim() > 2 and tensor.shape[-3] not in (1, heads):
        tensor = _with_heads(tensor, heads)
    return tensor.expand(*batch, heads, -1, -1).reshape(math.prod(batch), heads, *tensor.shape[-2:])


def _four_dimensional(mask: Tensor, batch: tuple[int, ...], rest: tuple[int, int, int]) -> Tensor:
    """The mask with one batch dimension. Each dimension along which it does not change has size 1."""
    full = (*(batch or (1,)), *rest)
    sizes = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.dim() > len(full) or any(size not in (1, wanted) for size, wanted in sizes):
        raise RuntimeError(
            f"scaled_dot_product_attention: attn_mask is {list(mask.shape)}, which does not broadcast to {list(full)}"
        )
    mask = mask if mask.requires_grad else _unexpanded(mask)
    mask = mask if mask.dim() == len(full) else mask[(None,) * (len(full) - mask.dim())]
    if len(full) > 4 and math.prod(mask.shape[:-3]) > 1:
        mask = mask.expand(*batch, -1, -1, -1)
    return mask.flatten(0, -4)


def _unexpanded(mask: Tensor) -> Tensor:
    for axis, (size, stride) in enumerate(zip(mask.shape, mask.stride(), strict=True)):
        if size > 1 and stride == 0:
            mask = mask.narrow(axis, 0, 1)
    return mask
