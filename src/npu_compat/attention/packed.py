"""Runs a plan on the TND operator."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_compat.attention import training_operator
from npu_compat.attention.merged import MergedAttention
from npu_compat.attention.pattern import Pattern
from npu_compat.attention.plan import Launch, Plan
from npu_compat.attention.rows import PlacedPlan, Unpadded, joined, placed_plan, to_card
from npu_compat.attention.scoring import Result, Scoring


def takes_slopes(plan: Plan) -> bool:
    """The operator measures ALiBi's distances from the main diagonal of each sequence."""
    return not plan.merged and all(launch.q_ends == launch.k_ends for launch in plan.launches)


def attend(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring, with_lse: bool, unpadded: Unpadded | None
) -> Result:
    plan = placed_plan(pattern, len(q), unpadded, q.device)
    q, k = training_operator.widened(q, k, v)
    if plan.merged:
        out, lse = MergedAttention.apply(q, k, v, scoring.sinks, plan, scoring._replace(sinks=None))
        return out, lse.T if with_lse else None
    outs, lses = [], []
    for placed in plan.launches:
        launch = placed.launch
        call = training_operator.Call(
            "TND", _for_launch(scoring, pattern, launch), launch.band, (launch.q_ends, launch.k_ends)
        )
        forward = call.forward(placed.queries.of(q), placed.keys.of(k), placed.keys.of(v))
        outs.append(forward.out)
        if with_lse:
            lses.append(placed.by_row(training_operator.log_sum_exp(forward)))
    return _in_query_order(outs, plan, 0), _in_query_order(lses, plan, math.inf).T if with_lse else None


def _for_launch(scoring: Scoring, pattern: Pattern, launch: Launch) -> Scoring:
    slopes = scoring.alibi_slopes
    if slopes is None or slopes.dim() == 1:
        return scoring
    q_ends = [sample[1] for sample in pattern.samples]
    samples = [bisect.bisect_right(q_ends, rows.start) for rows in launch.queries]
    if samples == list(range(len(slopes))):
        return scoring
    return scoring._replace(alibi_slopes=slopes.index_select(0, to_card(samples, slopes.device)))


def _in_query_order(parts: Sequence[Tensor], plan: PlacedPlan, blank: float) -> Tensor:
    if plan.sources:
        return joined(parts, blank).index_select(0, plan.sources[0])
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
