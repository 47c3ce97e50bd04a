"""Turns one source weight into the tensors that are written, and measures what that loses."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from npu_compat.checkpoint import floats
from npu_compat.checkpoint.errors import Damaged
from npu_compat.checkpoint.floats import Array
from npu_compat.checkpoint.fp8 import Weight
from npu_compat.checkpoint.shard import Content

_SMALLEST_SCALE = np.finfo(np.float32).tiny


class Encoded(NamedTuple):
    contents: dict[str, Content]
    error: float  # The norm of the change, over the norm of the source.


class _Error:
    def __init__(self, weight: Weight) -> None:
        self._weight, self._source, self._change = weight, 0.0, 0.0

    def add_source(self, values: Array) -> None:
        self._source += floats.sum_of_squares(values)
        if not math.isfinite(self._source):
            raise Damaged(self._weight.tensor.problem("it holds NaN or infinite values"))

    def add_change(self, change: Array) -> None:
        self._change += floats.sum_of_squares(change)
        if not math.isfinite(self._change):
            raise Damaged(self._weight.tensor.problem("it holds values too large for bf16"))

    def relative(self) -> float:
        return math.sqrt(self._change / self._source) if self._source else 0.0


def unchanged(weight: Weight) -> Encoded:
    tensor = weight.tensor
    data, start = np.empty(tensor.size, np.uint8), 0
    for piece in tensor.pieces():
        if floats.count_non_finite(piece, tensor.dtype)[0]:  # Masks and clipping bounds are infinite on purpose.
            raise Damaged(tensor.problem("it holds NaN values"))
        data[start : start + piece.size] = piece
        start += piece.size
    return Encoded({tensor.name: Content(tensor.dtype, tensor.shape, data)}, 0.0)


def as_bf16(weight: Weight) -> Encoded:
    tensor, error = weight.tensor, _Error(weight)
    data = np.empty((math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])), "<u2")
    for rows, values in weight.rows():
        error.add_source(values)
        data[rows] = floats.to_bf16(values)
        values -= floats.from_bf16(data[rows])
        error.add_change(values)
    return Encoded({tensor.name: Content("BF16", tensor.shape, data)}, error.relative())


def as_int8(weight: Weight) -> Encoded:
    tensor, error = weight.tensor, _Error(weight)
    data, scale_bits = np.empty(tensor.shape, np.int8), np.empty((tensor.shape[0], 1), "<u2")
    for rows, values in weight.rows():
        error.add_source(values)
        largest = np.abs(values).max(axis=1, keepdims=True)
        exact = np.where(largest > 0, np.maximum(largest / np.float32(127), _SMALLEST_SCALE), np.float32(1))
        # Loaders cast scales to bf16, so each is rounded before it is used, upwards so that no value is clipped.
        scale_bits[rows] = (exact.view(np.uint32) + 0xFFFF) >> 16
        scales = floats.from_bf16(scale_bits[rows])
        steps = np.rint(values / scales)
        data[rows] = steps
        steps *= scales
        values -= steps
        error.add_change(values)
    contents = {
        tensor.name: Content("I8", tensor.shape, data),
        f"{tensor.name}_scale": Content("BF16", scale_bits.shape, scale_bits),
    }
    return Encoded(contents, error.relative())
