"""One matrix product for each expert's rows, which grouped_gemm and transformer_engine both offer."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels import announce_unfused, experts, is_fusable
from npu_compat.kernels.checked import Fusion
from npu_compat.kernels.precision import without_autocast
from npu_compat.torch_internals import capture


def grouped_linear(rows: Tensor, sizes: Any, weights: Sequence[Tensor], name: str) -> Tensor:
    """[M, in] rows, sorted by expert, each times its expert's weight. An idle expert's gradient is zero, as on CUDA.

    The weights are one [E, in, out], or E of nn.Linear's [out, in]. `name` is what the caller calls `sizes`.
    """
    sizes = tuple(map(operator.index, sizes.tolist() if isinstance(sizes, Tensor) else sizes))
    is_stacked = weights[0].dim() == 3
    count = len(weights[0]) if is_stacked else len(weights)
    if len(sizes) != count or min(sizes, default=-1) < 0 or sum(sizes) != len(rows):
        raise ValueError(f"{name} must share the {len(rows)} rows among {count} experts, but is {list(sizes)!r:.80}")
    if rows.shape[1] != weights[0].shape[1] or rows.dtype != weights[0].dtype:
        raise ValueError(
            f"rows of {rows.shape[1]} {rows.dtype} channels do not fit weights that take "
            f"{weights[0].shape[1]} {weights[0].dtype} channels"
        )
    with without_autocast(rows):
        return (_PRODUCT if is_fusable(rows) and count > 1 else _plain)(rows, sizes, *weights)


def _plain(rows: Tensor, sizes: tuple[int, ...], *weights: Tensor) -> Tensor:
    matrices = weights[0].unbind() if weights[0].dim() == 3 else [weight.t() for weight in weights]
    return torch.cat([part @ matrix for part, matrix in zip(rows.split(list(sizes)), matrices, strict=True)])


def _fused(rows: Tensor, sizes: tuple[int, ...], *weights: Tensor) -> Tensor | None:
    fits = len(sizes) <= experts.MAX_GROUPS and max(weights[0].shape) < experts.INNER_LIMIT
    if not (fits and all(map(is_fusable, weights))):
        announce_unfused("npu_grouped_matmul", rows)
        return None
    counts = capture.to_device(torch.tensor(sizes, device="cpu"), rows.device)
    return experts.grouped_linear(rows, counts, weights[0] if weights[0].dim() == 3 else weights)


_PRODUCT = Fusion("grouped linear", "experts", _fused, _plain)
