"""``torch.cuda.FloatTensor`` and its kin, as constructors, as type tests and as casts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.callers import sees_cuda
from npu_compat.core.edits import Edits
from npu_compat.patches.devices.names import Alias
from npu_compat.patches.devices.translation import to_npu
from npu_compat.patches.operators import rare_tensors
from npu_compat.torch_internals import torch_private

_CUDA_PREFIX, _NPU_PREFIX = "torch.cuda.", "torch.npu."


class _TensorType(type):
    npu_type: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return rare_tensors.record(cls.npu_type(*args, **{name: to_npu(value) for name, value in kwargs.items()}))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.npu_type)


def apply(edits: Edits) -> None:
    for name in torch.cuda.__all__:
        if name.endswith("Tensor"):
            npu_type = getattr(torch.npu, name)  # type: ignore[attr-defined]
            facts = {"dtype": npu_type.dtype, "layout": torch.strided, "is_cuda": True, "is_sparse": False}
            edits.set(
                torch.cuda, name, _TensorType(name, (), {**facts, "npu_type": npu_type, "__module__": "torch.cuda"})
            )
    torch_private.wrap_tensor_method(edits, "type", _type)
    edits.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)


def _npu_type(kind: Any) -> Any:
    """torch_npu's tensor type for one of CUDA's or its name, else None."""
    if isinstance(kind, str) and kind[: len(_CUDA_PREFIX)] == _CUDA_PREFIX:
        kind = getattr(torch.cuda, kind[len(_CUDA_PREFIX) :], None)
    return kind.npu_type if isinstance(kind, _TensorType) else None


def _type(original: Callable[..., Any]) -> Callable[..., Any]:
    def type_(self: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        if dtype is None:
            name = original(self, **kwargs)
            if isinstance(name, str) and name.startswith(_NPU_PREFIX) and sees_cuda():
                return Alias(name.replace(_NPU_PREFIX, _CUDA_PREFIX), name)
            return name
        if npu_type := _npu_type(dtype):
            device = self.device if self.device.type == "npu" else "npu"
            return self.to(device, npu_type.dtype, non_blocking, **kwargs)
        if dtype is torch.float64 or dtype in rare_tensors.WATCHED:
            return self.to(dtype, non_blocking, **kwargs)
        return rare_tensors.record(original(self, dtype, non_blocking, **kwargs))

    return type_


def _set_default_tensor_type(original: Callable[..., None]) -> Callable[..., None]:
    moved_default_device = False

    def set_default_tensor_type(t: Any) -> None:
        nonlocal moved_default_device
        if npu_type := _npu_type(t):
            torch.set_default_dtype(npu_type.dtype)
            torch.set_default_device("npu")
        else:
            original(t)
            if moved_default_device:
                torch_private.clear_default_device()
        moved_default_device = npu_type is not None

    return set_default_tensor_type
