"""The limits on a call of npu_fusion_attention, and the meaning of its arguments.

The sources are op-plugin's manual page torch_npu-npu_fusion_attention.md and, for TND's refusals and the order of the
softmax statistics, attention/flash_attention_score in CANN's ops-transformer.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
import torch_npu
from torch import Tensor

from . import attention_rules as rules
from . import randomness
from .attention_rules import Arguments


def require(holds: object, message: str) -> None:
    if not holds:
        raise RuntimeError(f"npu_fusion_attention: {message}")


class CheckedCall:
    """The checked arguments of one forward or backward call, taken a sequence at a time."""

    def __init__(self, a: Arguments) -> None:
        self.layout, self.heads = a["input_layout"], a["head_num"]
        self.packed = self.layout == "TND"
        self.mask, self.prefix, self.sink = a["atten_mask"], a["prefix"], a.get("sink")
        self.mode = a["sparse_mode"]
        self.before, self.after = (a.get(f"{side}_tokens", a.get(f"{side}_tockens", 0)) for side in ("pre", "next"))
        self.pse, self.pse_type = a["pse"], a.get("pse_type", 1)
        self.scale, self.keep_prob = a.get("scale", a.get("scale_value", 1.0)), a["keep_prob"]
        self.softmax_layout = a.get("softmax_layout", "")
        for name in ("query_rope", "key_rope", "q_start_idx", "kv_start_idx"):
            require(a.get(name) is None, f"{name} is not emulated")
        require(a["padding_mask"] is None, "padding_mask is not supported")
        require(0 < self.keep_prob <= 1, "keep_prob must be in (0, 1]")
        require(
            self.softmax_layout in (("", "TND") if self.packed else ("",)), "softmax_layout is TND, and for TND only"
        )
        self._read_lengths(a)
        self._read_inputs(a["query"], a["key"], a["value"])
        self._check_mask()
        self._check_pse(a["query"].dtype)
        self._check_sink()

    def _read_lengths(self, a: Arguments) -> None:
        q_ends, k_ends = ([] if a[n] is None else list(map(int, a[n])) for n in ("actual_seq_qlen", "actual_seq_kvlen"))
        if self.packed:
            require(1 <= len(q_ends) == len(k_ends) <= 1024, "TND takes the ends of 1 to 1024 sequences")
        else:
            require(not q_ends and not k_ends, "sequence lengths are for TND only")
        self.batch = len(q_ends)
        while len(q_ends) > 1 and q_ends[-1] == k_ends[-1] == 0:  # Trailing zeros switch sequences off.
            del q_ends[-1], k_ends[-1]
        require(all([0, *ends] == sorted([0, *ends]) for ends in (q_ends, k_ends)), "sequence ends must not decrease")
        self.q_ends, self.k_ends = q_ends, k_ends

    def _read_inputs(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        require(q.dtype == k.dtype == v.dtype and q.dtype in (torch.half, torch.bfloat16, torch.float), "bad dtypes")
        require(self.layout in ("BSH", "SBH", "BSND", "BNSD", "TND"), f"unknown layout {self.layout}")
        require(q.dim() == k.dim() == v.dim() == len(self.layout), f"layout {self.layout} with {q.dim()} dimensions")
        require(q.numel() and k.numel() and v.numel(), "B, S, T and D start at 1")
        require(
            1 <= self.heads <= 256 and k.shape[:-1] == v.shape[:-1], "bad head_num, or key and value differ in shape"
        )
        if "H" in self.layout:
            size, rest = divmod(q.shape[-1], self.heads)
            require(not rest and k.shape[-1] % size == 0, "H is not a whole number of heads")
            self.groups = k.shape[-1] // size
        else:
            require(q.shape[self.layout.index("N")] == self.heads, "head_num is not the query's N")
            self.groups = k.shape[self.layout.index("N")]
        require(self.heads % self.groups == 0, "the key's N must divide the query's")
        if self.packed:
            require(self.q_ends[-1] <= len(q) and self.k_ends[-1] <= len(k), "the sequences end beyond T")
        self.q, self.k, self.v = self.like_query(q), self.like_key(k), self.like_key(v)
        require(len(self.q) == len(self.k), "batch sizes differ")
        require(768 >= self.q[0].shape[-1] == self.k[0].shape[-1] >= self.v[0].shape[-1], "bad head sizes")
        self.batch = self.batch or len(self.q)
        self.lengths = [(q.shape[1], k.shape[1]) for q, k in zip(self.q, self.k, strict=True)]
        self.longest = tuple(map(max, zip(*self.lengths, strict=True)))

    def _check_mask(self) -> None:
        mask, mode = self.mask, self.mode
        require(
            mode in ((0, 1, 2, 3, 4, 6, 7, 8) if self.packed else range(7)), f"no sparse_mode {mode} in {self.layout}"
        )
        if mask is None:
            return
        require(mode < 7, f"sparse_mode {mode} is not emulated")
        require(mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8")
        self.mask = mask = mask.bool()
        if mode in (2, 3, 4, 6):
            shape = [3072 if mode == 6 else 2048, 2048]
            require(rules.is_compressed_mask(mask, mode == 6), f"sparse_mode {mode} takes the {shape} compressed mask")
        else:
            leading = [(self.batch, self.heads), (self.batch, 1)] + [(1, 1), ()] * (mode != 5)
            fits = mask.shape[:-2] in ([()] if self.packed else leading) and mask.shape[-2:] == self.longest
            require(fits, f"get unsupported atten_mask shape {list(mask.shape)}")
        if mode in (0, 4):
            require(self.before + self.after >= 0, "the band is empty")
            require(not (self.packed and mode == 4 and self.before < 0), "TND takes no negative pre_tockens")
        if mode in (5, 6):
            require(
                self.prefix is not None and len(self.prefix) == self.batch <= 32,
                "prefix has one entry per sequence, up to 32",
            )
            fits = all(max(skv - sq, 0) <= n <= skv for n, (sq, skv) in zip(self.prefix, self.lengths, strict=True))
            require(fits, "prefix must lie in [max(Skv - Sq, 0), Skv]")

    def _check_pse(self, dtype: torch.dtype) -> None:
        pse, (sq, skv) = self.pse, self.longest
        require(self.pse_type in (range(4) if pse is not None else (1,)), "pse_type is 0 to 3, and 1 without pse")
        if pse is None:
            return
        require(all(map(all, self.lengths)), "pse does not go with empty sequences")
        square = all(sq == skv for sq, skv in self.lengths)
        if self.pse_type >= 2:
            require(
                pse.dtype == torch.float and pse.shape in ((self.heads,), (self.batch, self.heads)),
                "slopes are fp32 [N] or [B, N]",
            )
            require(square, "slopes need Sq = Skv")
            require(self.q[0].shape[-1] <= 512, "slopes take D up to 512")
            return
        require(pse.dtype == dtype, "pse must have the query's dtype")
        shapes = [] if self.packed else [(self.batch, sq), (1, sq), (self.batch, 1)]
        if square and self.mask is not None and self.mode in (0, 2, 3) and (self.packed or sq > 1024):
            shapes += [(self.batch, 1024), (1, 1024)]
        require(
            pse.shape in [(b, self.heads, rows, skv) for b, rows in shapes], f"unsupported pse shape {list(pse.shape)}"
        )

    def _check_sink(self) -> None:
        if self.sink is not None:
            version = tuple(map(int, torch_npu.utils.get_cann_version().split(".")[:2]))
            require(version >= (8, 5), "The param sink is not supported in this CANN version")
            require(self.sink.dtype == torch.float and self.sink.shape == (self.heads,), "sink is fp32 [N]")

    def like_query(self, t: Tensor) -> Sequence[Tensor]:
        """An [N, S, D] view per sequence."""
        return rules.cut(t, self.q_ends) if self.packed else rules.heads_first(t, self.layout, self.heads).unbind()

    def like_key(self, t: Tensor) -> Sequence[Tensor]:
        return rules.cut(t, self.k_ends) if self.packed else rules.heads_first(t, self.layout, self.groups).unbind()

    def like_statistics(self, t: Tensor) -> Sequence[Tensor]:
        if not self.packed:
            return t.unbind()
        if self.softmax_layout == "TND":
            return rules.cut(t, self.q_ends)
        # The statistics have the shape [T, N, 8], but lie head by head within each sequence.
        return [t[start:end].view(self.heads, end - start, 8) for start, end in itertools.pairwise([0, *self.q_ends])]

    def hidden(self, b: int) -> tuple[Tensor, Tensor]:
        """The pairs that are hidden, and the part of them that the kernel skips."""
        sq, skv = self.lengths[b]
        skipped = rules.outside_band(1 if self.mask is None else self.mode, sq, skv, self.before, self.after)
        if self.mask is None:
            return skipped, skipped
        if self.mode in (5, 6):
            skipped[:, : self.prefix[b]] = False
        hidden = skipped
        if self.mode in (0, 1, 5):
            hidden = self.mask[:sq, :skv] if self.mask.dim() == 2 else self.mask[b % len(self.mask)]
            agrees = (hidden == skipped).all() if self.mode == 5 else not (skipped & ~hidden).any()
            require(agrees, "pre_tockens, next_tockens or prefix disagree with atten_mask")
        require(not (self.packed and hidden.all(-1).any()), f"TND takes no row without a key (Sq {sq}, Skv {skv})")
        return hidden, skipped

    def _bias(self, b: int) -> Tensor:
        sq, skv = self.lengths[b]
        if self.pse_type >= 2:
            slopes, distance = self.pse if self.pse.dim() == 1 else self.pse[b], rules.ahead(sq, skv).abs().float()
            return -slopes.view(-1, 1, 1) * (distance if self.pse_type == 2 else distance.sqrt())
        pse = self.pse[b % len(self.pse)].float()
        if self.packed or pse.shape[1] not in (1, sq):
            # The compressed pse holds the last 1024 rows of a causal bias that depends only on distance.
            pse = pse[:, -1, rules.ahead(sq, skv).clamp(max=0) - 1]
        return pse * self.scale if self.pse_type == 1 else pse

    def scores(self, b: int, hidden: Tensor) -> Tensor:
        scores = (self.q[b].float() @ rules.per_query_head(self.k[b], self.heads).mT).mul_(self.scale)
        if self.pse is not None:
            scores += self._bias(b)
        return scores.masked_fill_(hidden, rules.LOWEST)

    def dropout(self, seed: int, offset: int) -> Sequence[Tensor | int]:
        """The factor for each sequence's probabilities."""
        if self.keep_prob == 1:
            return [1] * len(self.lengths)
        counts = [self.heads * sq * skv for sq, skv in self.lengths]
        factors = randomness.kept(sum(counts), self.keep_prob, int(seed), int(offset)).float() / self.keep_prob
        return [part.view(self.heads, *size) for part, size in zip(factors.split(counts), self.lengths, strict=True)]
