"""Decides whether a result differs from its reference by more than rounding explains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A float32 kernel may lose its last nine bits to a long sum or an approximated function.
_FLOAT32_ERROR, _FLOAT64_ERROR = 2.0**-14, 2.0**-40


class Difference(NamedTuple):
    difference: str  # For a reader.
    error: float | None = None  # The largest absolute error beyond the allowance. None if it is not a finite number.
    allowed: float | None = None  # What rounding explains at that element.


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(widest(tensor.dtype), copy=True)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _relative_error(dtype: torch.dtype, hf32: bool) -> float:
    """Two units in the last place for the narrow dtypes, whose kernels compute in float32 and round at the end."""
    if dtype == widest(dtype):
        return _FLOAT64_ERROR
    return max(_FLOAT32_ERROR, 2 * torch.finfo(torch.float16 if hf32 and dtype == torch.float32 else dtype).eps)


def perturbing(hf32: bool) -> Callable[[Tensor], Tensor]:
    """Widens a tensor and moves each element at random, as a rounding would. The job's generators are not touched."""
    generator = torch.Generator("cpu").manual_seed(0)

    def perturb(tensor: Tensor) -> Tensor:
        if not _is_inexact(tensor):
            return tensor.clone()
        signs = torch.randint(2, tensor.shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
        return widened(tensor).mul_(1 + signs * _relative_error(tensor.dtype, hf32) / 4)

    return perturb


def first_difference(
    actual: Sequence[Any], exact: Sequence[Any], others: Sequence[Sequence[Any]], hf32: bool
) -> Difference | None:
    """Each of `others` is the same call rounded in another harmless way, so it shows how far a right result strays."""
    for place, (ours, reference) in enumerate(zip(actual, exact, strict=False)):
        # A gradient that nobody asked for is None on one device, and may be anything on another.
        if ours is not None and reference is not None:
            harmless = [_tensor(other[place]) for other in others if other[place] is not None]
            difference = _difference(_tensor(ours), _tensor(reference), harmless, hf32)
            if difference:
                return difference
    return None


def _tensor(result: Any) -> Tensor:
    """item() returns a Python number, whose float has 64 bits."""
    if isinstance(result, Tensor):
        return result
    return torch.tensor(result, dtype=widest(torch.tensor(result, device="cpu").dtype), device="cpu")


def _difference(actual: Tensor, exact: Tensor, harmless: list[Tensor], hf32: bool) -> Difference | None:
    candidates = [other for other in (exact, *harmless) if other.shape == actual.shape]
    if not candidates:
        return Difference(f"the shape is {list(actual.shape)} where the CPU gives {list(exact.shape)}")
    if _is_inexact(actual) != _is_inexact(exact) or actual.is_complex() != exact.is_complex():
        return Difference(f"the dtype is {actual.dtype} where the CPU gives {exact.dtype}")
    ours, reference = widened(actual), widened(candidates[0])
    wrong = torch.ones_like(actual, dtype=torch.bool)
    for other in candidates:
        rounded = widened(other.to(actual.dtype))
        wrong &= (ours != rounded) & ~(ours.isnan() & rounded.isnan())
    if not wrong.any():
        return None
    if not _is_inexact(actual):
        ours, reference = ours.double(), reference.double()
        allowed = torch.zeros_like(ours)
    else:
        # A kernel may flush a subnormal number to zero.
        allowed = reference.abs() * _relative_error(actual.dtype, hf32) + torch.finfo(actual.dtype).tiny
        # An element that cancels to almost zero keeps the absolute error of its larger neighbours.
        strays = [((widened(other) - reference).abs() - allowed / 2).nan_to_num(0, 0, 0) for other in candidates]
        allowed = (allowed + 4 * max(0, *(float(stray.max()) for stray in strays))).nan_to_num(0, 0, 0)
    errors = (ours - reference).abs()
    wrong &= ~(errors <= allowed)
    if not wrong.any():
        return None
    worst = int(errors.nan_to_num(torch.inf).where(wrong, -1).argmax())
    value, wanted, error, bound = (each.flatten()[worst].item() for each in (ours, reference, errors, allowed))
    share = f"{int(wrong.sum())} of {wrong.numel()} values differ"
    words = f"{share}; the worst is {value:.6g} where the CPU gives {wanted:.6g}"
    return Difference(words, error if error < torch.inf else None, bound)
