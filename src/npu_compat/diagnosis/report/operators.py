"""Counts the operators that torch_npu itself sends to the CPU.

Its own warning cannot be counted: C++ prints it straight to stderr, and only once for each operator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_compat.ascend import dispatcher
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip

_NPU = "PrivateUse1"


def _as_tensor(number: complex, beside: torch.Tensor) -> torch.Tensor:
    """One that leads to the same result dtype as the number does, with as many of its digits as that allows."""
    dtype = torch.result_type(beside, number)
    widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
    exact = torch.tensor(number, dtype=widest, device="cpu")
    return exact if torch.result_type(beside, exact) == dtype else exact.to(dtype)


def _with_tensors(parameters: list[Any], args: tuple[Any, ...]) -> list[Any]:
    """In copysign(x, -1.0) the number reaches a Python kernel as it is, but the next kernel wants a tensor."""
    beside = next((value for value in args if isinstance(value, torch.Tensor)), None)
    return [
        _as_tensor(value, beside)
        if beside is not None and isinstance(value, int | float | complex) and str(parameter.type) == "Tensor"
        else value
        for value, parameter in zip(args, parameters, strict=False)
    ]


def _counted(name: str) -> Callable[..., Any]:
    parameters = dispatcher.arguments_of(name)
    fallback = torch.library.get_kernel(name, _NPU)
    why = f"the NPU has no kernel for {name}, so torch_npu runs it on the CPU."

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = fallback.call_boxed(keys, *_with_tensors(parameters, args), **kwargs)
        routes.fallback("cpu", name, why)
        return result

    return kernel


def count_cpu_fallbacks(edits: Edits) -> None:
    """Only operators that leave the card anyway are wrapped, so no fast path is slowed."""
    if not hasattr(torch.library, "get_kernel"):
        raise Skip("this torch has no torch.library.get_kernel; `npu-compat explain` finds the fallbacks in the log")
    library = dispatcher.library_until_undone(edits, "aten")
    for name in dispatcher.operators_without_an_npu_kernel():
        library.impl(name.removeprefix("aten::"), _counted(name), _NPU, with_keyset=True)
