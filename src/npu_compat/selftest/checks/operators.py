"""Each thing that the engine takes from the manual of npu_fusion_attention, asked of the operator directly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.ascend.limits import ATTENTION_SEQUENCES, ATTENTION_TOKENS
from npu_compat.attention import training_operator
from npu_compat.selftest.checks import dense
from npu_compat.selftest.checks.common import TOLERANCES, Setting, Yields, compare, measure, random, require_operator
from npu_compat.selftest.results import NotApplicable

_SCALE = 0.25
_QUERIES, _KEYS = (5, 1, 19), (9, 4, 19)


def _masked(mode: int) -> dict[str, Any]:
    return {"sparse_mode": mode, "atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1).to("cuda")}


def _ends(queries: Sequence[int], keys: Sequence[int]) -> dict[str, Any]:
    return {"actual_seq_qlen": dense.bounds(queries)[1:], "actual_seq_kvlen": dense.bounds(keys)[1:]}


def _all_outputs(layout: str, name: str = "npu_fusion_attention", **options: Any) -> Callable[..., Any]:
    operator = require_operator(name)

    def call(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None = None) -> Any:
        more = {} if sink is None else {"sink": sink}
        return operator(q, k, v, q.shape[layout.index("N")], layout, **{"scale": _SCALE, **options, **more})

    return call


def _operator(layout: str, name: str = "npu_fusion_attention", **options: Any) -> Callable[..., Tensor]:
    call = _all_outputs(layout, name, **options)
    return lambda *tensors: call(*tensors)[0]


def _sees(label: str, layout: str, visible: Tensor, **options: Any) -> Yields:
    reference = dense.attention(layout, visible, scale=_SCALE)
    return compare(label, _operator(layout, **options), reference, dense.inputs(layout, *visible.shape[-2:]))


def no_mask(setting: Setting) -> Yields:
    """Without a mask all is visible, `scale` multiplies the scores, and query head h uses key head h // group."""
    for layout in ("BNSD", "BSND"):
        yield from _sees(layout, layout, dense.band(5, 19, right=math.inf))
    yield from _sees("TND", "TND", dense.packed(_QUERIES, _KEYS, right=math.inf), **_ends(_QUERIES, _KEYS))


def causal_mode(setting: Setting) -> Yields:
    """Mode 3 with the compressed mask is causal from the bottom right."""
    for layout in ("BNSD", "BSND"):
        yield from _sees(layout, layout, dense.band(5, 19), **_masked(3))
    yield from _sees("TND", "TND", dense.packed(_QUERIES, _KEYS), **_masked(3), **_ends(_QUERIES, _KEYS))


def long_causal(setting: Setting) -> Yields:
    """The compressed mask serves sequences longer than itself."""
    queries = 8 if setting.is_emulated else 2100
    yield from _sees(f"{queries} x 2100", "BNSD", dense.band(queries, 2100), **_masked(3))
    yield from _sees("TND 8 x 2100", "TND", dense.band(8, 2100), **_masked(3), **_ends([8], [2100]))


def band_mode(setting: Setting) -> Yields:
    """Mode 4 counts from the bottom right, includes both ends, and takes a length for no limit."""
    for queries, keys, left, right in ((13, 19, 3, 0), (19, 19, 2, 3), (13, 19, 3, 13), (22, 19, 19, 3)):
        options = {**_masked(4), "pre_tockens": left, "next_tockens": right}
        label = f"{queries} x {keys}, ({left}, {right})"
        yield from _sees(label, "BSND", dense.band(queries, keys, left, right), **options)
        lengths = (queries, 4), (keys, 4)
        yield from _sees(f"TND {label}", "TND", dense.packed(*lengths, left, right), **options, **_ends(*lengths))


def full_mask(setting: Setting) -> Yields:
    """Mode 1 takes a whole mask, in which True hides."""
    for leading in ((1, 1), (2, 1), (2, dense.HEADS)):
        visible = (torch.rand(*leading, 13, 19) < 0.5) | (dense.ahead(13, 19) == 0)
        yield from _sees(str(list(visible.shape)), "BNSD", visible, sparse_mode=1, atten_mask=(~visible).to("cuda"))


def packed_limits(setting: Setting) -> Yields:
    """One launch takes as many sequences and tokens as the engine gives it. The two at its ends are compared."""
    length = 2 if setting.is_emulated else ATTENTION_TOKENS // ATTENTION_SEQUENCES
    lengths = [length] * ATTENTION_SEQUENCES
    operator = _operator("TND", **_masked(3), **_ends(lengths, lengths))

    def among_others(*tensors: Tensor) -> Tensor:
        filled = (torch.cat([t[:length], t.new_zeros(sum(lengths[2:]), *t.shape[1:]), t[length:]]) for t in tensors)
        out = operator(*filled)
        return torch.cat([out[:length], out[-length:]])

    reference = dense.attention("TND", dense.packed(lengths[:2], lengths[:2]), scale=_SCALE)
    yield from compare("", among_others, reference, dense.inputs("TND", 2 * length))
    yield f"{ATTENTION_SEQUENCES} sequences, {sum(lengths)} tokens"


def odd_inputs(setting: Setting) -> Yields:
    operator, reference = _operator("BSND"), dense.attention("BSND", scale=_SCALE)
    yield from compare("head size 72", operator, reference, dense.inputs("BSND", 19, size=72))
    yield from compare("float32", operator, reference, dense.inputs("BSND", 19, dtype=torch.float32))
    narrow_values = {**dense.inputs("BSND", 19), "v": random(2, 19, dense.KEY_HEADS, 16)}
    yield from compare("values narrower than keys", operator, reference, narrow_values)
    stacked = {"qkv": random(2, 19, 3, dense.HEADS, dense.HEAD_SIZE)}
    yield from compare("not contiguous", lambda t: operator(*t.unbind(2)), lambda t: reference(*t.unbind(2)), stacked)


def statistics(setting: Setting) -> Yields:
    """max + log(sum) is the log-sum-exp of the scaled scores. In TND it lies sequence by sequence, heads first."""
    for layout in ("BNSD", "BSND", "TND"):
        is_packed = layout == "TND"
        visible = dense.packed(_QUERIES, _KEYS) if is_packed else dense.band(5, 19)
        q, k, v = dense.inputs(layout, *visible.shape).values()
        operator = _all_outputs(layout, **_masked(3), **(_ends(_QUERIES, _KEYS) if is_packed else {}))
        top, total = (each.cpu().double() for each in operator(q.to("cuda"), k.to("cuda"), v.to("cuda"))[1:3])
        expected = dense.scores(q.double(), k.double(), layout, visible, _SCALE).logsumexp(-1)
        if is_packed:
            expected = torch.cat([part.flatten() for part in expected.split(_QUERIES, 1)]).view(-1, dense.HEADS)
        yield measure(layout, top + total.log(), expected[..., None].expand(*expected.shape, 8), 1e-2)


def trusted_statistics(setting: Setting) -> Yields:
    """Given the output and statistics of all the keys, backward over some of them gives their share."""
    backward, inputs = require_operator("npu_fusion_attention_grad"), dense.inputs("TND", 13, 19)
    q, k, v = (tensor.to("cuda") for tensor in inputs.values())
    out, top, total, unused, seed, offset, count = _all_outputs("TND", **_ends([13], [19]))(q, k, v)
    forward = {
        "attention_in": out,
        "softmax_max": top,
        "softmax_sum": total,
        "softmax_in": unused,
        "scale_value": _SCALE,
    }
    forward.update(seed=seed, offset=offset, numels=count)
    gradient = random(*out.shape)
    first, second = (
        backward(q, keys, values, gradient.to("cuda"), dense.HEADS, "TND", **forward, **_ends([13], [len(keys)]))
        for keys, values in zip(k.split([8, 11]), v.split([8, 11]), strict=True)
    )
    joined = first[0] + second[0], torch.cat([first[1], second[1]]), torch.cat([first[2], second[2]])
    exact = [tensor.double().requires_grad_() for tensor in inputs.values()]
    expected = torch.autograd.grad(dense.attention("TND", scale=_SCALE)(*exact), exact, gradient.double())
    for name, ours, theirs in zip(inputs, joined, expected, strict=True):
        yield measure(f"gradient of {name}", ours, theirs, TOLERANCES[q.dtype])


def alibi_slopes(setting: Setting) -> Yields:
    """With pse_type 2, a positive slope takes slope * distance from the scaled score."""
    require_operator("npu_fusion_attention_v2", "pse_type")
    distance = dense.ahead(19, 19).abs()
    for layout in ("BSND", "TND"):
        for shape in ((dense.HEADS,), (2, dense.HEADS)):
            slopes = dense.alibi_slopes(*shape)
            options = {
                "pse": slopes.to("cuda"),
                "pse_type": 2,
                **(_ends([19, 19], [19, 19]) if layout == "TND" else {}),
            }
            operator = _operator(layout, "npu_fusion_attention_v2", **options)
            reference = dense.attention("BSND", scale=_SCALE, bias=-slopes[..., None, None] * distance)
            on_card = _as_two_sequences(operator) if layout == "TND" else operator
            yield from compare(f"{layout}, slopes {list(shape)}", on_card, reference, dense.inputs("BSND", 19))


def _as_two_sequences(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: operator(*(tensor.flatten(0, 1) for tensor in tensors)).unflatten(0, (2, -1))


def sink(setting: Setting) -> Yields:
    """A sink joins the softmax's denominator only, and has a gradient."""
    require_operator("npu_fusion_attention", "sink")
    if not training_operator.card().has_sinks:
        raise NotApplicable("sinks need CANN 8.5")
    reference = dense.attention("BSND", dense.band(19, 19), scale=_SCALE)
    inputs = {**dense.inputs("BSND", 19), "sink": random(dense.HEADS, dtype=torch.float32)}
    yield from compare("BSND", _operator("BSND", **_masked(3)), reference, inputs)


def dropout_replay(setting: Setting) -> Yields:
    """Survivors are scaled by 1 / keep_prob, backward drops the same weights, and the card's generator decides."""
    return dense.check_dropout(_operator("BNSD", keep_prob=0.7, scale=dense.HEAD_SIZE**-0.5), 0.3)
