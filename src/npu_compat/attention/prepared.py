"""A mask that is recognised once and then run by every layer."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from npu_compat.attention import engine, recognition
from npu_compat.attention.key_ranges import KeyRanges
from npu_compat.attention.pattern import Band
from npu_compat.attention.rows import RangesOnCard
from npu_compat.attention.scoring import Result, Scoring
from npu_compat.core import routes
from npu_compat.torch_internals import capture


class PreparedMask:
    """Attention within `ranges`, and within the dense mask that `irregular` builds, if there is one."""

    def __init__(self, ranges: KeyRanges, irregular: Callable[[], Tensor] | None = None) -> None:
        self.ranges, self._irregular = ranges, irregular
        self._visible: dict[torch.device, Tensor] = {}

    @functools.cached_property
    def _found(self) -> recognition.EvenRows | recognition.PackedRows | None:
        return None if self._irregular else recognition.find(self.ranges)

    @property
    def is_regular(self) -> bool:
        """Whether samples, a window and spans describe the mask, so that no dense mask is needed."""
        return self._found is not None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, with_lse: bool = False) -> Result:
        """Takes checked BNSD inputs. The output is BSND, and the log-sum-exp [B, N, S]."""
        found, (_, queries, keys) = self._found, self.ranges.shape
        if isinstance(found, recognition.EvenRows):
            if found.keys != slice(0, keys):
                k, v = k[:, :, found.keys], v[:, :, found.keys]
            return attend_band(q, k, v, found.band, scoring, with_lse)
        # In decoding the mask is one row, and packing would copy the whole cache at every step.
        if found is not None and queries > 1:
            return engine.attend_rows(q, k, v, found.pattern, scoring, with_lse, found.unpadded)
        if queries > 1:
            routes.fallback(
                "costly",
                "dense attention mask",
                "this model's attention pattern is not made of samples, windows and spans, so it is computed through a "
                "dense mask, which takes memory and work quadratic in length.",
            )
        out, lse = engine.attend_masked(q, k, v, self.visible(q.device), None, scoring, with_lse)
        return out.transpose(1, 2), lse

    def visible(self, device: torch.device) -> Tensor:
        """The mask as [batch, 1, queries, keys] booleans."""
        if device not in self._visible:
            with capture.filling_a_cache():
                visible = RangesOnCard(self.ranges, device).dense()
                self._visible[device] = visible & self._irregular().to(device) if self._irregular else visible
        return self._visible[device]


def attend_band(q: Tensor, k: Tensor, v: Tensor, band: Band, scoring: Scoring, with_lse: bool = False) -> Result:
    """As `PreparedMask.attend`, where each row of the batch is one sample."""
    # Keys from a cache lie head by head, and fresh ones token by token. Following them spares the operator a copy.
    layout = "BNSD" if k.is_contiguous() else "BSND"
    axis = layout.index("S")
    q, k, v = (tensor.transpose(2, axis) for tensor in (q, k, v))
    out, lse = engine.attend_batch(q, k, v, layout, band, scoring, with_lse)
    return out.transpose(axis, 1), lse
