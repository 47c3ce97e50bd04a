"""npu_fusion_attention and its gradient: what they accept, and how they are called."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.ascend import limits
from npu_compat.ascend.chips import has_fused_operators, takes
from npu_compat.attention.pattern import CAUSAL, FULL, UNBOUNDED, Band
from npu_compat.attention.scoring import Scoring, needs_gradient
from npu_compat.core import routes
from npu_compat.core.versions import release_of
from npu_compat.torch_internals import capture, modes
from npu_compat.torch_internals.cards import on_card

_FIRST_CANN_WITH_SINKS = (8, 5)
_FULL_MASK_MODE, _CAUSAL_MODE, _BAND_MODE = 1, 3, 4
_PSE_HOLDS_SLOPES = 2  # A pse_type of CANN's aclnnFlashAttentionScoreV2.


class Features(NamedTuple):
    has_fused_operators: bool
    has_sinks: bool
    has_alibi: bool


@functools.cache
def card() -> Features:
    import torch_npu

    cann = getattr(torch_npu.npu.utils, "get_cann_version", str)()
    has_sinks = release_of(cann) >= _FIRST_CANN_WITH_SINKS
    return Features(
        has_fused_operators(),
        has_sinks and takes("npu_fusion_attention", "sink"),
        takes("npu_fusion_attention_v2", "pse_type"),
    )


def fallback_reason(q: Tensor, k: Tensor, v: Tensor, layout: str, scoring: Scoring) -> str | None:
    """What keeps these inputs from the fused operators, if anything."""
    if not on_card(q):
        return "tensors that are not on an NPU"
    if not card().has_fused_operators:
        return "this chip"
    if modes.is_transformed() and not torch.jit.is_tracing():  # The operator would drop a tangent in silence.
        return "torch.func or forward-mode AD"
    if q.dtype == torch.float64:
        return "float64"
    if scoring.softcap:
        return "softcap"
    if scoring.sinks is not None and not card().has_sinks:
        return "sinks before CANN 8.5 and torch_npu's release 7.3"
    if scoring.alibi_slopes is not None and (not card().has_alibi or needs_gradient(scoring.alibi_slopes)):
        return "ALiBi slopes that are trained" if card().has_alibi else "ALiBi in this torch_npu"
    if q.shape[layout.index("N")] > limits.ATTENTION_HEADS:
        return f"over {limits.ATTENTION_HEADS} heads"
    head_size = max(q.shape[-1], v.shape[-1])
    if scoring.alibi_slopes is not None and head_size > limits.ATTENTION_ALIBI_HEAD_SIZE:
        return f"ALiBi with head sizes over {limits.ATTENTION_ALIBI_HEAD_SIZE}"
    largest = limits.ATTENTION_HEAD_SIZE
    if layout == "TND" and needs_gradient(q, k, v):
        largest = limits.ATTENTION_PACKED_TRAINING_HEAD_SIZE
    if head_size > largest:
        return f"head sizes over {largest}"
    if layout != "TND":
        axis = layout.index("S")
        if max(q.shape[axis], k.shape[axis]) > limits.ATTENTION_TOKENS or len(q) > limits.ATTENTION_BATCH:
            return f"over {limits.ATTENTION_TOKENS:,} tokens in a row, or over {limits.ATTENTION_BATCH:,} rows"
    return None


def widened(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The operator takes no values wider than the keys. Zeros add nothing to a score."""
    missing = v.shape[-1] - k.shape[-1]
    if missing <= 0:
        return q, k
    return torch.nn.functional.pad(q, (0, missing)), torch.nn.functional.pad(k, (0, missing))


_compressed_masks: dict[torch.device, Tensor] = {}


def _compressed_mask(device: torch.device) -> Tensor:
    if device in _compressed_masks:
        return _compressed_masks[device]
    size = (limits.COMPRESSED_MASK_SIZE, limits.COMPRESSED_MASK_SIZE)
    if capture.is_capturing():  # The graph makes this one, so it has no values yet and cannot be kept.
        return torch.ones(size, dtype=torch.bool, device=device).triu_(1)
    with capture.filling_a_cache():
        mask = torch.ones(size, dtype=torch.bool, device="cpu").triu_(1).to(device)
    return _compressed_masks.setdefault(device, mask)


class Forward(NamedTuple):
    out: Tensor
    row_max: Tensor  # Each value is repeated over a last dimension of 8.
    row_sum: Tensor
    unused: Tensor
    seed: int
    offset: int
    numels: int


class Call(NamedTuple):
    """One launch of the training operator, apart from its q, k and v."""

    layout: str
    scoring: Scoring
    band: Band = FULL
    ends: tuple[list[int], list[int]] | None = None  # Of the queries and the keys of each TND sequence.
    hidden: Tensor | None = None  # A whole mask, in place of the band.

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        operator, slopes = torch.ops.npu.npu_fusion_attention, self.scoring.alibi_slopes
        options = self._options(q, k, "tockens" if slopes is None else "tokens")
        if slopes is not None:
            operator = torch.ops.npu.npu_fusion_attention_v2
            options.update(pse=slopes.detach().float().contiguous(), pse_type=_PSE_HOLDS_SLOPES)
        if self.scoring.sinks is not None:
            options["sink"] = self.scoring.sinks.float().contiguous()
        routes.ATTENTION[f"npu_fusion_attention {self.layout}"] += 1
        return Forward(*operator(q, k, v, scale=self.scoring.scale, **options))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, grad: Tensor, forward: Forward) -> tuple[Tensor, ...]:
        """The gradients of q, k and v, for a call without slopes or sinks."""
        return torch.ops.npu.npu_fusion_attention_grad(
            q,
            k,
            v,
            grad,
            softmax_max=forward.row_max,
            softmax_sum=forward.row_sum,
            softmax_in=forward.unused,
            attention_in=forward.out,
            scale_value=self.scoring.scale,
            seed=forward.seed,
            offset=forward.offset,
            numels=forward.numels,
            **self._options(q, k, "tockens"),
        )[:3]

    def _options(self, q: Tensor, k: Tensor, tokens: str) -> dict[str, Any]:
        options: dict[str, Any] = {
            "head_num": q.shape[self.layout.index("N")],
            "input_layout": self.layout,
            "keep_prob": 1 - self.scoring.dropout,
        }
        if self.ends is not None:
            options.update(actual_seq_qlen=self.ends[0], actual_seq_kvlen=self.ends[1])
        if self.hidden is not None:
            options.update(atten_mask=self.hidden, sparse_mode=_FULL_MASK_MODE)
        elif self.band == CAUSAL:
            options.update(atten_mask=_compressed_mask(q.device), sparse_mode=_CAUSAL_MODE)
        elif self.band != FULL:
            options.update(atten_mask=_compressed_mask(q.device), sparse_mode=_BAND_MODE)
            axis = self.layout.index("T" if self.layout == "TND" else "S")
            for side, size, limit in (("pre", self.band.left, k), ("next", self.band.right, q)):
                options[f"{side}_{tokens}"] = limit.shape[axis] if size == UNBOUNDED else size
        return options


def log_sum_exp(forward: Forward) -> Tensor:
    """The log-sum-exp, in the operator's own order. It is detached, since the operator would drop its gradient."""
    return forward.row_max.detach()[..., 0] + forward.row_sum.detach()[..., 0].log()
