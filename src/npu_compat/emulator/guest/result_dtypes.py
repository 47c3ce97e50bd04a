"""Results that have another dtype or shape on a card than on the CPU: see ascend/card_rules.tsv."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .internals import Operator
from .refusals import rules

_Kernel = Callable[..., Any]
_MASK_BLOCK = 16  # As in op-plugin's MaxPool2dWithIndicesKernelNpuOpApi.cpp.


def as_on_a_card(op: Operator, kernel: _Kernel) -> _Kernel:
    """The CPU's `kernel`, with the card's form of its results, or of the indices that it takes."""
    name = op.name().partition("::")[2]
    if name == "_pack_padded_sequence":
        return functools.partial(_packing_with_padding, kernel)
    is_pool_backward = name.endswith("_backward") and "pool" in name
    gives = rules.of(name.removesuffix("_backward") if is_pool_backward else name).gives
    if not gives:
        return kernel
    if is_pool_backward:
        return functools.partial(_with_card_indices, getattr(torch, gives[torch.float32]), kernel)
    return functools.partial(_with_card_dtype, gives, kernel)


def _with_card_dtype(gives: dict[torch.dtype, str], kernel: _Kernel, *args: Any, **kwargs: Any) -> Any:
    result, first = kernel(*args, **kwargs), next(rules.leaves(args))
    if first.dtype not in gives:
        return result
    dtype = first.dtype if gives[first.dtype] == "input" else getattr(torch, gives[first.dtype])
    if isinstance(result, tuple):
        is_mask = gives[first.dtype] == "int8"
        return *result[:-1], _as_mask(result[-1], args[1]) if is_mask else result[-1].to(dtype)
    return result.to(dtype) if isinstance(result, Tensor) else [tensor.to(dtype) for tensor in result]


def _as_mask(indices: Tensor, size: Sequence[int]) -> Tensor:
    """A max pool's mask in the card's shape. CANN does not document its bits, so it holds the indices here."""
    flat = indices.flatten(-2).int().contiguous().view(torch.int8)
    rows, columns = size[0] * size[-1], (math.ceil(flat.shape[-1] / 4 / _MASK_BLOCK) + 1) * 2 * _MASK_BLOCK
    # A window of one element has no room for them, and needs none. Negative padding cuts them off.
    return torch.nn.functional.pad(flat, (0, rows * columns - flat.shape[-1])).unflatten(-1, (rows, columns))


def _with_card_indices(dtype: torch.dtype, kernel: _Kernel, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    *window, indices = rest
    if indices.dtype is not dtype and grad.dtype is not torch.float64:
        raise RuntimeError(f"AclNN_Parameter_Error(EZ1001): a pool's indices must be {dtype}, not {indices.dtype}")
    if dtype is torch.int8 and indices.shape[-2] == 1:
        indices = torch.ops.aten.max_pool2d_with_indices(x, *window)[1]
    elif dtype is torch.int8:
        used = 4 * grad.shape[-2] * grad.shape[-1]
        indices = indices.flatten(-2)[..., :used].contiguous().view(torch.int32).view(grad.shape)
    return kernel(grad, x, *window, indices.long())


def _packing_with_padding(kernel: _Kernel, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    batch_sizes = kernel(x, lengths, batch_first)[1]
    return (x.transpose(0, 1) if batch_first else x)[: len(batch_sizes)].flatten(0, 1), batch_sizes


def padded_lstm(lstm: _Kernel, data: Tensor, batch_sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """torch_npu's packed LSTM takes the padding too, and gives [steps, batch, features]."""
    padded = data.unflatten(0, (len(batch_sizes), -1))
    is_real = torch.arange(padded.shape[1], device="cpu") < batch_sizes[:, None]
    output, *state = lstm(padded[is_real], batch_sizes, *rest)
    return output.new_zeros(*is_real.shape, output.shape[1]).index_put((is_real,), output), *state
