"""What the checks share: inputs, tolerances, and the comparison of a card's result with the CPU's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from npu_compat.selftest.results import Figure, Measure, NotApplicable

Yields = Iterator[Measure | Figure | str]

# Of the largest error, as a share of the largest expected value. They leave room for rounding inside a kernel.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class Setting(NamedTuple):
    is_emulated: bool
    folder: Path  # Removed at the end, even after a crash.


def half_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.npu.is_bf16_supported() else torch.float16  # type: ignore[attr-defined]


def require_operator(name: str, argument: str | None = None) -> Callable[..., Tensor]:
    from npu_compat.ascend import chips

    if not chips.has_fused_operators():
        raise NotApplicable("this chip has no fused operators, so npu_compat does not call them")
    if not hasattr(torch.ops.npu, name) or (argument and not chips.takes(name, argument)):
        raise NotApplicable(f"this torch_npu has no {name}" + (f" with `{argument}`" if argument else ""))
    return getattr(torch.ops.npu, name)  # type: ignore[no-any-return]


def random(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """On the CPU, and already rounded, so that the card and the reference start from the same numbers."""
    return torch.randn(shape).to(dtype or half_dtype())


def measure(what: str, actual: Tensor | None, expected: Tensor, tolerance: float) -> Measure:
    if actual is None or actual.shape != expected.shape:
        return Measure(f"{what} (missing, or of the wrong shape)", math.inf, tolerance)
    actual, expected = actual.detach().cpu().double(), expected.detach().double()
    return Measure(what, float((actual - expected).abs().max() / (expected.abs().max() or 1.0)), tolerance)


def holds(what: str, condition: object) -> Measure:
    return Measure(what, 0 if condition else 1, 0)


def compare(
    label: str,
    on_card: Callable[..., Tensor],
    on_cpu: Callable[..., Tensor],
    inputs: Mapping[str, Tensor],
    tolerance: float | None = None,
    backward: bool = True,
) -> Iterator[Measure]:
    """The output and each input's gradient, against float64. The output must have the first input's dtype."""
    dtype = next(iter(inputs.values())).dtype
    tolerance, prefix = tolerance or TOLERANCES[dtype], f"{label} " if label else ""
    ours = [tensor.to("cuda").requires_grad_(backward) for tensor in inputs.values()]
    theirs = [tensor.double().requires_grad_(backward) for tensor in inputs.values()]
    actual, expected = on_card(*ours), on_cpu(*theirs)
    yield measure(f"{prefix}output", actual, expected, tolerance)
    yield holds(f"{prefix}output is {dtype} on the card", actual.dtype == dtype and actual.device.type == "npu")
    if backward and actual.shape == expected.shape:
        gradient = random(*expected.shape, dtype=dtype)
        actual.backward(gradient.to(actual.device, actual.dtype))
        expected.backward(gradient.double())
        for name, our, their in zip(inputs, ours, theirs, strict=True):
            assert their.grad is not None
            yield measure(f"{prefix}gradient of {name}", our.grad, their.grad, tolerance)
