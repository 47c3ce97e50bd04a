"""``FlopCounterMode`` counts the backward pass of ``matmul``, for which torch_npu has an operator of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates


def apply(edits: Edits) -> None:
    formula = flop_counter.shape_wrapper(_matmul_backward)
    edits.set_item(flop_counter.flop_registry, torch.ops.aten.matmul_backward, formula)
    if predates("torch", (2, 6)):  # Compat: torch < 2.6. Its counter does not take matmul apart either.
        edits.set_item(flop_counter.flop_registry, torch.ops.aten.matmul, flop_counter.shape_wrapper(_matmul))


def _matmul(left: Sequence[int], right: Sequence[int], out_shape: Sequence[int]) -> int:
    """As on CUDA, a product with a vector is not counted."""
    return 0 if len(right) == 1 else 2 * math.prod(out_shape) * left[-1]


def _matmul_backward(
    grad: Sequence[int], left: Sequence[int], right: Sequence[int], wanted: Sequence[bool], **kwargs: Any
) -> int:
    return sum(wanted) * _matmul(left, right, grad)
