"""``out_dtype=`` of the matrix products, which torch has from 2.8 and torch_npu only from 2.9."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.torch_internals import dispatcher, registry, torch_private

_NAMES = ("mm", "bmm", "addmm", "baddbmm")


def apply(edits: Edits) -> None:
    if dispatcher.find("mm.dtype") is None:  # Compat: torch < 2.8. Its functions lack the keyword.
        for name in _NAMES:
            torch_private.wrap_builtin(edits, torch, name, _taking_the_keyword)
        return
    # Compat: torch < 2.9. Its torch_npu lacks the kernels.
    operators = [dispatcher.find(f"{name}.{form}") for name in _NAMES for form in ("dtype", "dtype_out")]
    lacking = [operator for operator in operators if not registry.has_kernel(operator, registry.NPU)]
    if not lacking:
        raise Skip("this torch_npu has kernels for out_dtype")
    for operator in lacking:
        registry.replace(edits, operator, functools.partial(_kernel, getattr(torch, operator.overloadpacket.__name__)))


def _taking_the_keyword(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def product(*args: Any, **kwargs: Any) -> Tensor:
        if "out_dtype" in kwargs:
            return _widened(original, *args, **kwargs)
        return original(*args, **kwargs)

    return product


def _kernel(product: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return _widened(product, *args[:-1], out_dtype=args[-1], **kwargs)


def _widened(product: Callable[..., Tensor], *tensors: Tensor, out_dtype: torch.dtype | None, **kwargs: Any) -> Tensor:
    """The product of two 16-bit numbers is exact in float32, so widening them first gives CUDA's sum."""
    if out_dtype is None:
        return product(*tensors, **kwargs)
    left, right = (tensor.dtype for tensor in tensors[-2:])
    widens = out_dtype is torch.float32 and left in (torch.float16, torch.bfloat16)
    if left is not right or not (widens or out_dtype is left):
        raise RuntimeError(
            f"out_dtype must be the dtype of both factors, or float32 for 16-bit ones: got {out_dtype} for "
            f"{left} and {right}"
        )
    with torch_private.no_autocast():
        return product(*(tensor.to(out_dtype) for tensor in tensors), **kwargs)
