"""Dense masks and biases that a caller or a model built itself."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from npu_compat.attention import host_copies, stripes
from npu_compat.attention.key_ranges import Shape
from npu_compat.attention.prepared import PreparedMask
from npu_compat.torch_internals import capture

# No score makes up for a bias as low as this. In float16 the limit is half the lowest value.
_HIDES = -1e8


class Recognised(NamedTuple):
    only_hides: bool  # False for a true bias, of which nothing more is said.
    visible: Tensor | None = None  # A float mask as booleans, which the fused operator takes.
    has_fully_masked_rows: bool = False
    prepared: PreparedMask | None = None  # If samples, a window and spans describe the mask.
    has_finite_masked_rows: bool = False  # A softmax over such a row gives equal weights, where -inf gives none.


def recognise(mask: Tensor, shape: Shape) -> Recognised:
    """What a 4-D mask of booleans (True = visible) or additive floats says, for one read for all layers."""
    if capture.is_capturing():  # Nothing can be read, and the mask may change before a replay.
        return Recognised(mask.dtype == torch.bool, has_fully_masked_rows=True)
    return host_copies.once(mask, _recognise, shape)


def _recognise(mask: Tensor, shape: Shape) -> Recognised:
    if not mask.numel():
        return Recognised(mask.dtype == torch.bool)
    summary, facts = stripes.Summary(shape), []
    for rows in stripes.cut(mask.shape[2], mask[:, :, 0].numel()):
        part = mask[:, :, rows]
        visible = part if part.dtype == torch.bool else part == 0
        summary.add(visible[:, 0].expand(-1, -1, shape.keys))
        is_fully_masked = ~visible.any(-1)
        found = [(visible != visible[:, :1]).any(), is_fully_masked.any()]
        if visible is not part:
            found.append(~(visible | (part <= max(_HIDES, torch.finfo(part.dtype).min / 2))).all())
            found.append((is_fully_masked & (part.amax(-1) > -torch.inf)).any())
        facts.append(torch.stack(found))
    prepared, (heads_differ, has_fully_masked_rows, *of_floats) = summary.read(torch.stack(facts).any(0).unbind())
    is_bias, has_finite_masked_rows = of_floats or (False, False)
    if is_bias:
        return Recognised(False)
    as_booleans = mask == 0 if of_floats else None
    return Recognised(
        True, as_booleans, has_fully_masked_rows, None if heads_differ else prepared, has_finite_masked_rows
    )
