"""npu_fused_infer_attention_score, unquantised, over dense or paged keys.

A call outside the limits in op-plugin's manual page torch_npu-npu_fused_infer_attention_score.md raises. What that
page leaves undefined is NaN.
"""

from __future__ import annotations

import torch
from torch import Tensor

from . import attention_rules as rules
from .attention_rules import Arguments
from .counting import CountedLaunch, record_launch

_NOT_EMULATED = ("quant", "rope", "shared_prefix", "padding_size", "pse_shift")


def _require(holds: object, message: str) -> None:
    if not holds:
        raise RuntimeError(f"npu_fused_infer_attention_score: {message}")


def _sequences(t: Tensor, layout: str, heads: int, lengths: list[int] | None) -> list[Tensor]:
    """An [N, S, D] view of the valid part of each sequence."""
    fits = t.dim() == len(layout) and (
        t.shape[-1] % heads == 0 if layout == "BSH" else t.shape[layout.index("N")] == heads
    )
    _require(fits, f"{list(t.shape)} is not {layout} with {heads} heads")
    if layout == "TND":
        lengths = lengths or []
        _require(lengths and len(lengths) <= 4096, "TND takes the ends of 1 to 4096 sequences")
        _require([0, *lengths, len(t)] == sorted([0, *lengths, len(t)]), "sequence ends must not decrease or pass T")
        return rules.cut(t, lengths)
    t = rules.heads_first(t, layout, heads)
    lengths = _per_sequence(lengths or [t.shape[2]], len(t), t.shape[2])
    return [sequence[:, :n] for sequence, n in zip(t, lengths, strict=True)]


def _per_sequence(lengths: list[int], batch: int, limit: int) -> list[int]:
    lengths = (lengths * batch if len(lengths) == 1 else lengths)[:batch]
    _require(len(lengths) == batch and all(0 <= n <= limit for n in lengths), f"give 1 or B lengths of at most {limit}")
    return lengths


def _paged_sequences(cache: Tensor, layout: str, heads: int, batch: int, decode: bool, a: Arguments) -> list[Tensor]:
    table, size = a["block_table"], a["block_size"]
    step, largest = (16, 1024) if layout == "TND" else (16 if decode else 128, 512)
    _require(0 < size <= largest and size % step == 0, f"block_size must be a multiple of {step} up to {largest}")
    _require(
        table.dtype == torch.int32 and table.dim() == 2 and len(table) == batch, "block_table is int32 [B, blocks]"
    )
    _require(a["actual_seq_lengths_kv"], "a paged cache needs actual_seq_lengths_kv")
    _require(cache.numel() < 2**31, "a paged cache must have fewer than 2^31 elements")
    if cache.dim() == 3 and cache.shape[-1] % heads == 0:
        cache = rules.heads_first(cache, "BSH", heads)
    else:
        _require(layout in ("BNSD", "TND"), f"{layout} takes only a [blocks, block_size, H] cache")
    _require(
        cache.dim() == 4 and cache.shape[1:3] == (heads, size),
        "the cache is [blocks, block_size, H] or [blocks, N, block_size, D]",
    )
    lengths = _per_sequence(a["actual_seq_lengths_kv"], batch, table.shape[1] * size)  # Not cumulative, even in TND.
    used = [row[: -(-n // size)].long() for row, n in zip(table, lengths, strict=True)]
    _require(sum(map(len, used)) <= len(cache), "the cache has fewer blocks than the sequences need")
    _require(all(((ids >= 0) & (ids < len(cache))).all() for ids in used), "block_table points outside the cache")
    return [cache[ids].transpose(0, 1).flatten(1, 2)[:, :n] for ids, n in zip(used, lengths, strict=True)]


def _full_masks(layout: str, batch: int, decode: bool, mode: int, a: Arguments) -> Tensor | None:
    """Checks atten_mask. Returns one [Sq, Skv] mask per sequence, or None if the mode alone decides."""
    mask, query, key = a["atten_mask"], a["query"], a["key"]
    if mask is None:
        _require(mode == 0, f"sparse_mode {mode} needs atten_mask")
        return None
    _require(mask.dtype in (torch.bool, torch.int8, torch.uint8), "atten_mask must be bool, int8 or uint8")
    if mode >= 2:
        fits = mask.shape[:-2] in ((), (1,), (1, 1)) and rules.is_compressed_mask(mask.bool().flatten(0, -2))
        _require(fits, f"sparse_mode {mode} takes the [2048, 2048] compressed mask")
        return None
    _require(layout != "TND", "a full mask in TND is not emulated")
    sq = query.shape[layout.index("S")]
    skv = key.shape[layout.index("S")] if a["block_table"] is None else a["block_table"].shape[1] * a["block_size"]
    leading = [(1, sq), (batch, 1, sq), (1, 1, sq), (batch,) if decode else (sq,)]
    _require(
        mask.shape[:-1] in leading and mask.shape[-1] >= skv, f"get unsupported atten_mask shape {list(mask.shape)}"
    )
    return mask.bool().view(-1, sq, mask.shape[-1]).expand(batch, -1, -1)


def _check(layout: str, heads: int, groups: int, a: Arguments) -> None:
    query, key, value = a["query"], a["key"], a["value"]
    for name, given in a.items():
        _require(
            not (isinstance(given, torch.Tensor) and any(word in name for word in _NOT_EMULATED)),
            f"{name} is not emulated",
        )
        _require(not isinstance(given, torch.Tensor) or given.is_contiguous(), f"{name} must be contiguous")
    _require(
        a["input_layout"] in ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND"), f"layout {a['input_layout']} is not emulated"
    )
    _require(query.dim() == len(layout), f"layout {layout} with {query.dim()} dimensions")
    _require(
        query.dtype == key.dtype == value.dtype and query.dtype in (torch.half, torch.bfloat16),
        "inputs are fp16 or bf16",
    )
    _require(1 <= heads <= 256 and heads % groups == 0 and heads // groups <= 64, "bad head counts")
    _require(key.shape[:-1] == value.shape[:-1], "key and value differ in shape")


def fused_infer_attention_score(a: Arguments) -> tuple[Tensor, Tensor]:
    query, heads = a["query"], a["num_heads"]
    layout, groups = a["input_layout"].split("_")[0], a["num_key_value_heads"] or heads
    _check(layout, heads, groups, a)
    if query.numel() == 0:
        return torch.empty_like(query), rules.undefined((0,))
    # A single query token takes another kernel, which ignores the mode, the band and the query lengths.
    decode = layout != "TND" and query.shape[layout.index("S")] == 1
    mode, q_lengths = (0, None) if decode else (a["sparse_mode"], a["actual_seq_lengths"])
    _require(mode in range(5) and a["inner_precise"] in range(2 if decode else 4), "bad sparse_mode or inner_precise")
    _require(not (decode and a["input_layout"] == "BNSD_BSND"), "BNSD_BSND needs Sq > 1")

    queries = _sequences(query, layout, heads, q_lengths)
    if a["block_table"] is None:
        keys, values = (_sequences(a[name], layout, groups, a["actual_seq_lengths_kv"]) for name in ("key", "value"))
    else:
        keys, values = (_paged_sequences(a[name], layout, groups, len(queries), decode, a) for name in ("key", "value"))
    _require(len(queries) == len(keys), "batch sizes differ")
    dq, dk, dv = (t[0].shape[-1] for t in (queries, keys, values))
    _require(dq == dk and dq <= 512 and dq % 16 == 0, "D must be a multiple of 16 up to 512")
    _require(
        (dk, dv) in ((128, 128), (192, 128), (192, 192)) if layout == "TND" else dk == dv,
        f"{layout} takes no D of {dk} and {dv}",
    )
    _require(not decode or max(k.shape[1] for k in keys) <= 262144, "Skv is at most 262144 when Sq = 1")
    masks = _full_masks(layout, len(queries), decode, mode, a)
    band = 1 if decode or a["atten_mask"] is None else mode

    out = rules.undefined((*query.shape[:-1], dv * (heads if layout == "BSH" else 1)), query.dtype)
    rows = (len(query), heads) if layout == "TND" else (len(query), heads, query.shape[layout.index("S")])
    lse = rules.undefined((*rows, 1))
    outs, lses = (
        _sequences(out, layout, heads, q_lengths),
        _sequences(lse, "TND" if layout == "TND" else "BNSD", heads, q_lengths),
    )
    pairs = 0
    for b, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        sq, skv = q.shape[1], k.shape[1]
        if not (sq and skv):
            outs[b].zero_()
            continue
        skipped = rules.outside_band(band, sq, skv, a["pre_tokens"], a["next_tokens"])
        hidden = skipped if masks is None else skipped | masks[b, :sq, :skv]
        scores = (q.float() @ rules.per_query_head(k, heads).mT).mul_(a["scale"]).masked_fill_(hidden, rules.LOWEST)
        top, total = rules.softmax_statistics(scores, a["inner_precise"] >= 2 or bool(skipped.all(-1).any()))
        outs[b].copy_(rules.probabilities(scores, top, total) @ rules.per_query_head(v, heads))
        lses[b].copy_((top + total.log()).masked_fill(top == rules.LOWEST, torch.nan))
        pairs += int((~skipped).sum())
    record_launch(CountedLaunch(a["input_layout"], a["sparse_mode"], pairs))
    if a["input_layout"] == "BNSD_BSND":
        out = out.transpose(1, 2)
    return out, (lse if a["softmax_lse_flag"] else lse.new_empty(0))


OPERATORS = {"npu_fused_infer_attention_score": fused_infer_attention_score}
