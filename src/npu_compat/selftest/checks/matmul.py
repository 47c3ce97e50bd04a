"""Matrix products, forward and backward."""

from __future__ import annotations

import torch

from npu_compat.selftest.checks.common import Setting, Yields, compare, half_dtype, random
from npu_compat.selftest.results import NotApplicable


def _product(dtype: torch.dtype, tolerance: float) -> Yields:
    yield from compare(
        "",
        torch.matmul,
        torch.matmul,
        {"a": random(129, 256, dtype=dtype), "b": random(256, 67, dtype=dtype)},
        tolerance,
    )


def float32(setting: Setting) -> Yields:
    # A chip without bf16 multiplies float32 in float16.
    return _product(torch.float32, 1e-4 if half_dtype() == torch.bfloat16 else 2e-3)


def float16(setting: Setting) -> Yields:
    return _product(torch.float16, 2e-3)


def bfloat16(setting: Setting) -> Yields:
    if half_dtype() != torch.bfloat16:
        raise NotApplicable("this chip has no bf16")
    return _product(torch.bfloat16, 1e-2)
