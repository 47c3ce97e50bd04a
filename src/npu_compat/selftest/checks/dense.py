"""Attention by its definition, on the CPU. It shares nothing with the engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from npu_compat.selftest.checks.common import compare, holds, random
from npu_compat.selftest.results import Measure

HEADS, KEY_HEADS, HEAD_SIZE = 4, 2, 32


def inputs(
    layout: str, queries: int, keys: int | None = None, dtype: torch.dtype | None = None, size: int = HEAD_SIZE
) -> dict[str, Tensor]:
    def one(length: int, heads: int) -> Tensor:
        sizes = {"B": 2, "N": heads, "S": length, "T": length, "D": size}
        return random(*(sizes[axis] for axis in layout), dtype=dtype)

    return {"q": one(queries, HEADS), "k": one(keys or queries, KEY_HEADS), "v": one(keys or queries, KEY_HEADS)}


def bounds(lengths: Sequence[int]) -> list[int]:
    return [0, *accumulate(lengths)]


def ahead(queries: int, keys: int) -> Tensor:
    """How far each key lies ahead of each query, with the last query at the last key."""
    return torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]


def band(queries: int, keys: int, left: float = math.inf, right: float = 0) -> Tensor:
    """True where visible. The default is causal."""
    return (ahead(queries, keys) >= -left) & (ahead(queries, keys) <= right)


def packed(q_lengths: Sequence[int], k_lengths: Sequence[int], left: float = math.inf, right: float = 0) -> Tensor:
    return torch.block_diag(*(band(*lengths, left, right) for lengths in zip(q_lengths, k_lengths, strict=True)))


def _heads_first(tensor: Tensor, layout: str) -> Tensor:
    """Its own inverse."""
    return tensor if layout == "BNSD" else tensor.transpose(-3, -2)


def scores(
    q: Tensor,
    k: Tensor,
    layout: str,
    visible: Tensor | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    q, k = _heads_first(q, layout), _heads_first(k, layout)
    result = q @ k.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT * (scale or q.shape[-1] ** -0.5)
    result = softcap * (result / softcap).tanh() if softcap else result
    result = result if bias is None else result + bias
    return result if visible is None else result.masked_fill(~visible, -math.inf)


def attention(
    layout: str, visible: Tensor | None = None, factors: Tensor | None = None, **options: float | Tensor | None
) -> Callable[..., Tensor]:
    """`factors` multiply the weights, as dropout does. A row that sees no key gives zeros."""

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        logits = scores(q, k, layout, visible, **options)  # type: ignore[arg-type]
        # One more logit takes weight but has no value. Without sinks it counts only in a fully masked row.
        extra = logits.new_full((1,), -1e30) if sinks is None else sinks.view(-1, 1, 1)
        weights = torch.cat([logits, extra.expand(*logits.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
        values = _heads_first(v, layout)
        values = values.repeat_interleave(logits.shape[-3] // values.shape[-3], -3)
        return _heads_first((weights if factors is None else weights * factors) @ values, layout)

    return attend


def alibi_slopes(*shape: int) -> Tensor:
    return torch.rand(shape) / 2 + 0.05


def check_dropout(attend: Callable[..., Tensor], rate: float) -> Iterator[Measure]:
    """`attend` takes BNSD inputs and drops weights. With the identity for v, its output shows which."""
    q, k, v = inputs("BNSD", HEAD_SIZE).values()
    state = torch.cuda.get_rng_state()
    identity = torch.eye(HEAD_SIZE, dtype=q.dtype).expand_as(v).contiguous()
    kept, kept_next = (attend(*(t.to("cuda") for t in (q, k, identity))).cpu() != 0 for _ in range(2))
    yield Measure("share of weights dropped", abs(1 - float(kept.double().mean()) - rate), 0.03)
    yield holds("the next call drops other weights", not torch.equal(kept, kept_next))
    torch.cuda.set_rng_state(state)
    reference = attention("BNSD", factors=kept.double() / (1 - rate))
    yield from compare("replayed", attend, reference, {"q": q, "k": k, "v": v})
