"""Transformer Engine's attention layer, on the engine."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.attention import checks, engine
from npu_compat.attention.pattern import FULL, Band, Pattern
from npu_compat.attention.scoring import Scoring
from npu_compat.attention.tracing import never_traced
from npu_compat.core import routes
from npu_compat.standins.absent import refusal, refuse_unless_default
from npu_compat.torch_internals import capture

from ..distributed import checkpoint, get_distributed_world_size
from ..module.base import TransformerEngineBaseModule
from . import context_parallel, masks
from .masks import Boundaries

_NAMES = ("query_layer", "key_layer", "value_layer")


class DotProductAttention(TransformerEngineBaseModule):
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
    ) -> None:
        super().__init__()
        flags = "--qk-clip and --log-max-attention-logit"
        refuse_unless_default("DotProductAttention", flags, return_max_logit=return_max_logit)
        self._set_up(tp_group, tp_size, False, get_rng_state_tracker)
        # Under sequence parallelism, Transformer Engine draws the dropout from the default generator.
        self._forks_for_dropout = not sequence_parallel
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, num_gqa_groups or num_attention_heads
        self.num_gqa_groups_per_partition = self.num_gqa_groups // self.tp_size
        widths = (kv_channels, kv_channels) if isinstance(kv_channels, int) else kv_channels
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = widths
        self.softmax_scale = widths[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.attention_dropout, self.attention_type, self.qkv_format = attention_dropout, attention_type, qkv_format
        self.attn_mask_type = masks.canonical(attn_mask_type)
        self.window_size = tuple(masks.band_of(self.attn_mask_type, window_size))
        self.layer_number = 1 if layer_number is None else layer_number
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self._add_sinks(softmax_type, num_attention_heads // self.tp_size)

    def _add_sinks(self, softmax_type: str, heads: int) -> None:
        self.softmax_type = softmax_type
        if softmax_type == "learnable":
            self.softmax_offset: Tensor | None = torch.nn.Parameter(torch.zeros(heads, device="cuda"))
        elif softmax_type in ("vanilla", "off-by-one"):
            self.softmax_offset = None if softmax_type == "vanilla" else torch.zeros(heads, device="cuda")
        else:
            raise ValueError(f'softmax_type must be "vanilla", "off-by-one" or "learnable", not {softmax_type!r}')

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None, cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        if isinstance(cp_group, list | tuple):
            raise refusal("hierarchical context parallelism", "--cp-comm-type a2a+p2p")
        self.cp_group, self.cp_global_ranks = cp_group, cp_global_ranks
        self.cp_stream, self.cp_comm_type = cp_stream, cp_comm_type

    @never_traced
    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
    ) -> Tensor:
        """The result has the layout of the queries, with its heads joined. Padding gives zeros.

        In `attention_mask` True hides, and only the padding and arbitrary mask types look at it. The longest lengths,
        `fast_zero_fill` and `pad_between_seqs` are hints that the engine does not need.
        """
        refuse_unless_default("DotProductAttention", inference_params=inference_params)
        layout, mask_type = qkv_format or self.qkv_format, masks.canonical(attn_mask_type or self.attn_mask_type)
        if layout not in ("sbhd", "bshd", "thd"):
            raise ValueError(f'qkv_format must be "sbhd", "bshd" or "thd", not {layout!r}')
        band = masks.band_of(mask_type, self.window_size if window_size is None else window_size)
        inputs = [each.transpose(0, 1) if layout == "sbhd" else each for each in (query_layer, key_layer, value_layer)]
        engine_layout = "TND" if layout == "thd" else "BSND"
        q, k, v = checks.inputs(inputs[0], inputs[1], inputs[2], engine_layout, _NAMES, keep_half=True)
        bias, slopes = self._bias_and_slopes(q, core_attention_bias_type, core_attention_bias, alibi_slopes)
        scoring = checks.scoring(
            q,
            engine_layout,
            len(cu_seqlens_q) - 1 if layout == "thd" and cu_seqlens_q is not None else len(q),
            scale=self.softmax_scale,
            dropout=self.attention_dropout if self.training else 0.0,
            alibi_slopes=slopes,
            sinks=None if self.softmax_offset is None else self.softmax_offset.float(),
            names=("softmax_scale", "attention_dropout"),
        )
        is_shared = self.cp_group is not None and get_distributed_world_size(self.cp_group) > 1
        if is_shared and (bias is not None or slopes is not None):
            raise refusal("context parallelism with a bias or ALiBi", context_parallel.FLAG)
        if layout == "thd":
            if bias is not None or mask_type == "arbitrary":
                raise refusal('a bias or an arbitrary mask with qkv_format "thd"')
            of_q = Boundaries.read("cu_seqlens_q", cu_seqlens_q, cu_seqlens_q_padded)
            is_same = cu_seqlens_kv is cu_seqlens_q and cu_seqlens_kv_padded is cu_seqlens_q_padded
            of_kv = of_q if is_same else Boundaries.read("cu_seqlens_kv", cu_seqlens_kv, cu_seqlens_kv_padded)
            attend = functools.partial(self._shared if is_shared else _packed, of_q, of_kv, mask_type)
        elif is_shared:
            attend = functools.partial(self._shared_batch, mask_type)
        else:
            attend = functools.partial(_batch, attention_mask, (cu_seqlens_q, cu_seqlens_kv), bias, mask_type)
        with self._forked() if scoring.dropout and self._forks_for_dropout else contextlib.nullcontext():
            if checkpoint_core_attention:
                out = checkpoint(attend, q, k, v, band, scoring, use_reentrant=False)
            else:
                out = attend(q, k, v, band, scoring)
        return (out.transpose(0, 1) if layout == "sbhd" else out).contiguous().flatten(-2)

    def _bias_and_slopes(
        self, q: Tensor, kind: str, bias: Tensor | None, slopes: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        if kind == "no_bias":
            return None, None
        if kind == "alibi":
            defaults = torch.tensor(masks.default_slopes(q.shape[-2]), dtype=torch.float32, device="cpu")
            return None, capture.to_device(defaults, q.device) if slopes is None else slopes.detach()
        if kind not in ("pre_scale_bias", "post_scale_bias") or bias is None:
            raise ValueError(f"core_attention_bias_type {kind!r} is unknown, or lacks its core_attention_bias")
        return bias * self.softmax_scale if kind == "pre_scale_bias" else bias, None

    def _shared(
        self,
        of_q: Boundaries,
        of_kv: Boundaries,
        mask_type: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        band: Band,
        scoring: Scoring,
    ) -> Tensor:
        if of_q != of_kv:
            raise refusal("context parallelism where queries and keys have different boundaries", context_parallel.FLAG)
        if self.cp_comm_type != "all_gather":
            why = f'context parallelism gathers the keys in place of "{self.cp_comm_type}", with the same result.'
            routes.fallback("changed", "transformer_engine cp_comm_type", why)
        return context_parallel.attend(q, k, v, *of_q, band, scoring, self.cp_group)

    def _shared_batch(self, mask_type: str, q: Tensor, k: Tensor, v: Tensor, band: Band, scoring: Scoring) -> Tensor:
        if "padding" in mask_type or mask_type == "arbitrary":
            raise refusal(f'context parallelism with a "{mask_type}" mask on a batch', context_parallel.FLAG)
        length = q.shape[1] * get_distributed_world_size(self.cp_group)
        rows = Boundaries(tuple(row * length for row in range(len(q) + 1)), (length,) * len(q))
        packed = [each.flatten(0, 1) for each in (q, k, v)]
        out = self._shared(rows, rows, mask_type, packed[0], packed[1], packed[2], band, scoring)
        return out.unflatten(0, q.shape[:2])


def _packed(
    of_q: Boundaries, of_kv: Boundaries, mask_type: str, q: Tensor, k: Tensor, v: Tensor, band: Band, scoring: Scoring
) -> Tensor:
    samples = masks.packed(of_q, of_kv, len(q), len(k), masks.starts_top_left(mask_type))
    return engine.attend_packed(q, k, v, Pattern(samples, band), scoring)[0]


def _batch(
    attention_mask: Any,
    cu_seqlens: tuple[Tensor | None, Tensor | None],
    bias: Tensor | None,
    mask_type: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    band: Band,
    scoring: Scoring,
) -> Tensor:
    """Attention over [B, S, N, D]. What a band cannot say becomes a dense mask, which is made on the card."""
    queries, keys = q.shape[1], k.shape[1]
    is_top_left = masks.starts_top_left(mask_type)
    offset: Tensor | int = 0 if is_top_left else keys - queries
    visible = None
    if "padding" in mask_type:
        real_queries, real_keys = masks.real_tokens(attention_mask, *cu_seqlens, queries, keys)
        visible = real_queries & real_keys
        if not is_top_left:
            offset = real_keys.sum(-1, keepdim=True) - real_queries.sum(-2, keepdim=True)
    elif mask_type == "arbitrary" and attention_mask is not None:
        visible = attention_mask.logical_not()
    if visible is None and bias is None and (queries == keys or not is_top_left):
        return engine.attend_batch(q, k, v, "BSND", band, scoring)[0]
    if scoring.alibi_slopes is not None and queries != keys:
        raise refusal(f'ALiBi with a "{mask_type}" mask where queries and keys differ in number')
    if band != FULL:
        in_band = masks.within_band(band, offset, queries, keys, q.device)
        visible = in_band if visible is None else visible & in_band
    mask = bias if visible is None else visible if bias is None else engine.masked_by(bias, visible)
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return engine.attend_masked(q, k, v, checks.mask(mask, q, k), None, scoring)[0].transpose(1, 2)  # type: ignore[arg-type]
