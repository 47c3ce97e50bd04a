"""Runs a plan whose launches each hold a part of a row's softmax.

The operator passes no gradient through its statistics, so autograd cannot follow the merge. Its backward, given the
merged output and statistics, yields exactly that launch's share of the gradients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.attention import first_order, training_operator
from npu_compat.attention.plan import Launch
from npu_compat.attention.rows import PlacedPlan, joined
from npu_compat.attention.scoring import Scoring

_LOWEST = torch.finfo(torch.float32).min


def _call(launch: Launch, scoring: Scoring) -> training_operator.Call:
    return training_operator.Call("TND", scoring, launch.band, (launch.q_ends, launch.k_ends))


class MergedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: PlacedPlan, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        outs, maxima, sums, ctx.dropout_states = [], [], [], []
        for placed in plan.launches:
            forward = _call(placed.launch, scoring).forward(placed.queries.of(q), placed.keys.of(k), placed.keys.of(v))
            outs.append(forward.out)
            maxima.append(placed.by_row(forward.row_max[..., 0]))
            sums.append(placed.by_row(forward.row_sum[..., 0]))
            ctx.dropout_states.append(forward[3:])
        all_outs, all_maxima, all_sums = joined(outs, 0), joined(maxima, _LOWEST), joined(sums, 0)
        maxima, sums = ([each.index_select(0, rows) for rows in plan.sources] for each in (all_maxima, all_sums))
        if sinks is not None:
            maxima.append(sinks.float())
            sums.append(torch.ones_like(maxima[-1]))
        row_max = functools.reduce(torch.maximum, maxima)
        shares = [total * (top - row_max).exp() for top, total in zip(maxima, sums, strict=True)]
        row_sum = functools.reduce(torch.add, shares)
        is_empty = row_sum == 0
        row_sum = row_sum.masked_fill(is_empty, 1)
        weighted = (
            all_outs.index_select(0, rows) * (share / row_sum)[..., None]
            for rows, share in zip(plan.sources, shares, strict=False)
        )
        out = functools.reduce(torch.add, weighted).to(q.dtype)
        lse = (row_max + row_sum.log()).masked_fill(is_empty, math.inf)
        ctx.plan, ctx.scoring = plan, scoring
        ctx.save_for_backward(q, k, v, sinks, out, row_max, row_sum)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, row_max, row_sum = saved
        totals = gradients(ctx.plan, ctx.scoring, (q, k, v), grad, out, row_max, row_sum, ctx.dropout_states)
        sinks_grad = None
        if sinks is not None:
            taken = (sinks.float() - row_max).exp() / row_sum
            sinks_grad = -(taken * (grad.float() * out).sum(-1)).sum(0).to(sinks.dtype)
        return *totals, sinks_grad, None, None


def gradients(
    plan: PlacedPlan,
    scoring: Scoring,
    inputs: Sequence[Tensor],
    grad: Tensor,
    out: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    dropout_states: Sequence[tuple[Any, ...]],
) -> Sequence[Tensor]:
    """The gradients of q, k and v, given the whole softmax's statistics as [T, N]."""
    q, k, v = inputs
    totals: list[Tensor] = []
    for placed, dropout_state in zip(plan.launches, dropout_states, strict=True):
        queries, keys = placed.queries, placed.keys
        top, total = (placed.in_operator_order(queries.of(each)) for each in (row_max, row_sum))
        forward = training_operator.Forward(queries.of(out), top, total, *dropout_state)
        own = queries.of(q), keys.of(k), keys.of(v)
        shares = _call(placed.launch, scoring).backward(*own, queries.of(grad), forward)
        if len(plan.launches) == 1 and own[0] is q and own[1] is k:
            return shares
        totals = totals or [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs]
        for rows, tensor, share in zip((queries, keys, keys), totals, shares, strict=True):
            rows.add_to(tensor, share)
    return [tensor.to(q.dtype) for tensor in totals]
