"""``FlopCounterMode`` counts the backward pass of ``matmul``, for which torch_npu has an operator of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from npu_compat.core.edits import Edits


def apply(edits: Edits) -> None:
    formula = flop_counter.shape_wrapper(_matmul_backward)
    edits.set_item(flop_counter.flop_registry, torch.ops.aten.matmul_backward, formula)


def _matmul_backward(
    grad: Sequence[int], left: Sequence[int], right: Sequence[int], wanted: Sequence[bool], **kwargs: Any
) -> int:
    """Each gradient costs as much as the product. As on CUDA, a product with a vector is not counted."""
    return 0 if len(right) == 1 else sum(wanted) * 2 * math.prod(grad) * left[-1]
