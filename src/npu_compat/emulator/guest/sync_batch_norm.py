"""The steps of SyncBatchNorm, which torch has no CPU kernels for. Statistics are in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.float().view(-1, *[1] * (x.dim() - 2))


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.float(), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.float().sum()
    shares = counts.float()[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean).square())).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, _: float) -> Tensor:
    out = (x - _by_channel(mean, x)) * _by_channel(invstd if weight is None else invstd * weight, x)
    return (out if bias is None else out + _by_channel(bias, x)).to(x.dtype)


def _backward_sums(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    plain, centred = (part.sum(_all_but_channels(x)) for part in (dy.float(), dy * (x - _by_channel(mean, x))))
    dtype = x.dtype if weight is None else weight.dtype
    results = (plain, centred, (centred * invstd).to(dtype), plain.to(dtype))
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, (wanted[0], *wanted), strict=True))


def _backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    shift, slope = (_by_channel(each / counts.sum(), x) for each in (plain, centred * invstd.square()))
    gain = _by_channel(invstd if weight is None else invstd * weight, x)
    return ((dy - shift - (x - _by_channel(mean, x)) * slope) * gain).to(x.dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
}


def _sums(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.float().sum(_all_but_channels(x)), x.float().square().sum(_all_but_channels(x))


def _gather_sums(
    x: Tensor,
    sums: Tensor,
    square_sums: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum(0, keepdim=True)
    mean, square = (each.sum(0, keepdim=True) / total for each in (sums, square_sums))
    invstd = (square - mean.square() + eps).rsqrt()
    return _gather_stats(x, mean, invstd, running_mean, running_var, momentum, eps, total)


# Compat: torch < 2.11. Its torch_npu has a SyncBatchNorm of its own, which calls these.
NPU_OPERATORS: dict[str, Callable[..., Any]] = {
    "batch_norm_reduce": _sums,
    "batch_norm_gather_stats_update": _gather_sums,
}
