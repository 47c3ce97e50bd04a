"""The layer norm and the RMS norm over several last dimensions, as apex and transformer_engine offer them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels.norm import rms_norm
from npu_compat.kernels.precision import cast, upcast, without_autocast


def as_shape(normalized_shape: Any) -> torch.Size:
    return torch.Size((int(normalized_shape),) if isinstance(normalized_shape, numbers.Integral) else normalized_shape)


def normalised(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, is_rms: bool
) -> Tensor:
    """The result has the dtype of x, and is rounded to it only once."""
    shape = tuple(shape)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"the input is {list(x.shape)}, which does not end with the norm's shape {list(shape)}")
    with without_autocast(x):
        if is_rms:
            weight = x.new_ones(shape) if weight is None else weight
            if len(shape) == 1:
                return rms_norm(x, weight, eps)
            return rms_norm(x.flatten(-len(shape)), weight.flatten(), eps).reshape(x.shape)
        is_one_dtype = all(each is None or each.dtype == x.dtype for each in (weight, bias))
        rows = x if is_one_dtype else upcast(x)
        weight, bias = (None if each is None else cast(each, rows.dtype) for each in (weight, bias))
        return cast(torch.nn.functional.layer_norm(rows, shape, weight, bias, eps), x.dtype)
