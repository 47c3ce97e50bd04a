"""Dense masks and biases that a caller or a model built itself."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_compat.attention import host_copies, key_ranges
from npu_compat.attention.key_ranges import Shape
from npu_compat.attention.prepared import PreparedMask

# No score makes up for a bias as low as this. In float16 the limit is half the lowest value.
_HIDES = -1e8


class Recognised(NamedTuple):
    only_hides: bool  # False for a true bias, of which nothing more is said.
    visible: Tensor | None = None  # A float mask as booleans, which the fused operator takes.
    has_fully_masked_rows: bool = False
    prepared: PreparedMask | None = None  # If samples, a window and spans describe the mask.


def recognise(mask: Tensor, shape: Shape, layer: object = None) -> Recognised:
    """What a 4-D mask of booleans (True = visible) or additive floats says, for one read for all layers."""
    return host_copies.once(mask, _recognise, shape, layer=layer)


@torch.inference_mode(False)  # The same mask may serve a training step next.
@torch.no_grad()
def _recognise(mask: Tensor, shape: Shape) -> Recognised:
    if not mask.numel():
        return Recognised(mask.dtype == torch.bool)
    visible = mask if mask.dtype == torch.bool else mask == 0
    only_hides = visible.new_ones(())
    if visible is not mask:
        only_hides = (visible | (mask <= max(_HIDES, torch.finfo(mask.dtype).min / 2))).all()
    rows = visible[:, 0].expand(-1, -1, shape.keys)
    marks = rows.to(torch.uint8)
    # A key that no query sees is padding. A query's keys are one range if it sees all the others from first to last.
    facts = [only_hides, visible.any(-1).all(), (visible == visible[:, :1]).all(), rows.any(1)]
    facts += [marks.argmax(-1), marks.flip(-1).argmax(-1), rows.sum(-1, dtype=torch.int32)]
    hides, all_rows_see, heads_agree, key_mask, start, from_end, count = (
        copy.values for copy in host_copies.read(facts) if copy
    )
    if not hides:
        return Recognised(False)
    stop, tokens_before = np.where(count, shape.keys - from_end, start), np.pad(key_mask.cumsum(1), ((0, 0), (1, 0)))
    between = np.take_along_axis(tokens_before, stop, 1) - np.take_along_axis(tokens_before, start, 1)
    prepared = PreparedMask(key_ranges.of_rows(shape, start, stop, key_mask != 0))
    is_regular = heads_agree and (between == count).all() and prepared.is_regular
    return Recognised(True, None if visible is mask else visible, not all_rows_see, prepared if is_regular else None)
