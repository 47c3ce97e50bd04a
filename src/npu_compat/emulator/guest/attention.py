"""npu_fusion_attention as its manual describes it, written for clarity. What the manual leaves undefined is NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import attention_rules as rules
from . import randomness
from .attention_call import CheckedCall, require
from .attention_rules import Arguments
from .counting import CountedLaunch, record_launch
from .memory import CPU


def fusion_attention(a: Arguments) -> tuple[Any, ...]:
    call, query = CheckedCall(a), a["query"]
    seed, offset = a.get("seed", 0), a.get("offset", 0)
    if call.keep_prob < 1 and not seed and a.get("dropout_mask") is None:
        seed, offset = randomness.draw(a["device"])
    width = call.v[0].shape[-1] * (call.heads if "H" in call.layout else 1)
    out = rules.undefined((*query.shape[:-1], width), query.dtype)
    rows = (len(query), call.heads) if call.packed else (call.batch, call.heads, call.longest[0])
    tops, totals = rules.undefined((*rows, 8)), rules.undefined((*rows, 8))
    parts = zip(
        call.like_query(out),
        call.like_statistics(tops),
        call.like_statistics(totals),
        call.dropout(seed, offset),
        strict=True,
    )
    pairs = 0
    for b, (out_part, top_part, total_part, dropout) in enumerate(parts):
        hidden, skipped = call.hidden(b)
        if not all(call.lengths[b]):
            continue
        scores = call.scores(b, hidden)
        zero_empty_rows = a["inner_precise"] == 2 or bool(skipped.all(-1).any())
        top, total = rules.softmax_statistics(scores, zero_empty_rows, call.sink)
        out_part.copy_(
            rules.probabilities(scores, top, total).mul_(dropout) @ rules.per_query_head(call.v[b], call.heads)
        )
        top_part.copy_(top)
        total_part.copy_(total)
        pairs += int((~skipped).sum())
    record_launch(CountedLaunch(call.layout, call.mode, pairs))
    return out, tops, totals, out.new_empty(0), seed, offset, sum(call.heads * sq * skv for sq, skv in call.lengths)


def fusion_attention_v3(a: Arguments) -> tuple[Any, ...]:
    *tensors, seed, offset, _ = fusion_attention(a)
    return *tensors, torch.tensor([seed], device=CPU), torch.tensor([offset], device=CPU)


def fusion_attention_grad(a: Arguments) -> tuple[Any, ...]:
    """Like the kernel, trusts the output and the statistics that it is handed."""
    call = CheckedCall(a)
    require(
        all(a[name] is not None for name in ("softmax_max", "softmax_sum", "attention_in")),
        "forward results are missing",
    )
    require(not call.packed or call.q[0].shape[-1] <= 512, "the TND backward takes D up to 512")
    dq, dk, dv = (rules.undefined(a[name].shape, a[name].dtype) for name in ("query", "key", "value"))
    dsink = torch.zeros(0 if call.sink is None else call.heads, dtype=torch.float, device=CPU)
    parts = zip(
        call.like_query(dq), call.like_key(dk), call.like_key(dv),
        call.like_query(a["dy"].float()), call.like_query(a["attention_in"].float()),
        call.like_statistics(a["softmax_max"].contiguous()), call.like_statistics(a["softmax_sum"].contiguous()),
        call.dropout(a["seed"], a["offset"]), strict=True,
    )  # fmt: skip
    for b, (dq_part, dk_part, dv_part, dy, out, top, total, dropout) in enumerate(parts):
        top, total, mean = top[..., :1], total[..., :1], (dy * out).sum(-1, keepdim=True)
        k, v = (rules.per_query_head(t[b], call.heads) for t in (call.k, call.v))
        weights = rules.probabilities(call.scores(b, call.hidden(b)[0]), top, total)
        dscores = weights * (dy @ v.mT * dropout - mean) * call.scale
        dq_part.copy_(dscores @ k if call.lengths[b][1] else dq_part)
        dk_part.copy_((dscores.mT @ call.q[b].float()).unflatten(0, (call.groups, -1)).sum(1))
        dv_part.copy_(((weights * dropout).mT @ dy).unflatten(0, (call.groups, -1)).sum(1))
        if call.sink is not None:
            dsink -= (rules.probabilities(call.sink.view(-1, 1, 1), top, total) * mean).sum((1, 2))
    dpse = None if call.pse is None else rules.undefined(call.pse.shape, call.pse.dtype)  # CANN leaves it unset.
    dropes = [None, None] * ("query_rope" in a)
    return dq, dk, dv, dpse, *dropes, *[dsink] * ("sink" in a)


def ring_attention_update(a: Arguments) -> tuple[Any, ...]:
    """Merges two parts of a softmax, as op-plugin's _op_plugin_docs.py describes. Only the SBH layout is emulated."""
    outs, tops, totals = ([a[f"{side}_{name}"] for side in ("prev", "cur")] for name in _RING_OPERANDS)
    length, batch, _ = outs[0].shape
    shape = (batch, tops[0].shape[1], length, 8)
    fits = a["input_layout"] == "SBH" and (outs[0].shape, outs[0].dtype) == (outs[1].shape, outs[1].dtype)
    if not (fits and all(t.shape == shape and t.dtype == torch.float for t in tops + totals)):
        raise RuntimeError("npu_ring_attention_update: give two like SBH outputs and fp32 [B, N, S, 8] statistics")
    top = torch.maximum(*tops)
    shares = [total * (own - top).exp() for own, total in zip(tops, totals, strict=True)]
    total, merged = shares[0] + shares[1], torch.empty_like(outs[0])
    first, second, into = (rules.heads_first(t, "SBH", shape[1]) for t in (*outs, merged))
    into.copy_((first * shares[0][..., :1] + second * shares[1][..., :1]) / total[..., :1])
    return merged, top, total


_RING_OPERANDS = ("attn_out", "softmax_max", "softmax_sum")
OPERATORS: dict[str, Callable[[Arguments], tuple[Any, ...]]] = {
    "npu_fusion_attention": fusion_attention,
    "npu_fusion_attention_v2": fusion_attention,
    "npu_fusion_attention_v3": fusion_attention_v3,
    "npu_fusion_attention_grad": fusion_attention_grad,
    "npu_fusion_attention_grad_v2": fusion_attention_grad,
    "npu_fusion_attention_grad_v3": fusion_attention_grad,
    "npu_ring_attention_update": ring_attention_update,
}
