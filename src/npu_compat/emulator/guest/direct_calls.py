"""Operators that torch_npu calls in CANN directly, past the dispatcher. cann/operators.cpp sends them here."""

from __future__ import annotations

import ctypes
import traceback

import torch
from torch import Tensor

from . import internals, kernels
from .counting import CANN
from .memory import CPU

_ACL_BOOL = 12


def _host_tensor(description: bytes) -> Tensor:
    address, dtype, *sizes = map(int, description.split())
    if dtype != _ACL_BOOL:
        raise NotImplementedError("a direct call of CANN is emulated only for boolean masks")
    shape, strides = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    storage = internals.storage_at(address, CPU, extent)
    return internals.empty(0, dtype=torch.bool, device=CPU).set_(storage, 0, shape, strides)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
def _run(name: bytes, source: bytes, target: bytes, diagonal: int) -> bool:
    try:
        with internals.no_torch_function(), internals.kernels_only():
            kernel = kernels.aten_kernel(internals.find_operator(f"aten::{name.decode()}.out"))
            kernel(_host_tensor(source), *[diagonal] * (name == b"triu"), out=_host_tensor(target))
    except Exception:  # An exception cannot pass through C, which reports the failure to torch_npu.
        traceback.print_exc()
        return False
    return True


def listen() -> None:
    CANN.emulatorOnDirectCall(_run)
