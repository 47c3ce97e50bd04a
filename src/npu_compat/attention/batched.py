"""Runs a batch of equally long rows on the fused operators, in the caller's layout."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from npu_compat.attention import decode, training_operator
from npu_compat.attention.pattern import FULL, Band
from npu_compat.attention.scoring import Result, Scoring


def attend(q: Tensor, k: Tensor, v: Tensor, layout: str, band: Band, scoring: Scoring, with_lse: bool) -> Result:
    axis = layout.index("S")
    masked_rows, queries, unseen, keys = band.trim((0, q.shape[axis], 0, k.shape[axis]))
    if masked_rows:
        q = q.narrow(axis, masked_rows, queries - masked_rows)
    if unseen:
        k, v = (tensor.narrow(axis, unseen, keys - unseen) for tensor in (k, v))
    if q.shape[axis] == 1 and decode.fits(q, k, v, layout, scoring, keys - unseen):
        out, lse = decode.attend(q, k, v, layout, scoring, with_lse)
    else:
        call = training_operator.Call(layout, scoring, band.within(queries - masked_rows, keys - unseen))
        forward = call.forward(*training_operator.widened(q, k, v), v)
        out, lse = forward.out, training_operator.log_sum_exp(forward) if with_lse else None
    if masked_rows:
        out = torch.nn.functional.pad(out, (*(0, 0) * (3 - axis), masked_rows, 0))
        lse = None if lse is None else torch.nn.functional.pad(lse, (masked_rows, 0), value=math.inf)
    return out, lse


def attend_masked(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring, with_lse: bool) -> Result:
    """BNSD inputs under a four-dimensional bool mask."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    # The operator averages the values for a fully masked row, so such a row sees all and is zeroed afterwards.
    is_fully_masked = ~visible.any(-1, keepdim=True)
    leading = (batch, heads) if visible.shape[1] > 1 else visible.shape[:2]
    hidden = (~(visible | is_fully_masked)).expand(*leading, queries, keys).contiguous()
    if queries == 1 and leading[1] == 1 and decode.fits(q, k, v, "BNSD", scoring, keys):
        hidden = hidden.expand(batch, 1, 1, keys).contiguous()
        out, lse = decode.attend(q, k, v, "BNSD", scoring, with_lse, hidden=hidden)
    else:
        call = training_operator.Call("BNSD", scoring, FULL, hidden=hidden)
        forward = call.forward(*training_operator.widened(q, k, v), v)
        out, lse = forward.out, training_operator.log_sum_exp(forward) if with_lse else None
    lse = None if lse is None else lse.masked_fill(is_fully_masked[..., 0], math.inf)
    return out.masked_fill(is_fully_masked, 0), lse
