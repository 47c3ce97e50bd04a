"""Reports the rare dtypes and ranks that arise elsewhere than in ``.to`` and the factories."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.patches.operators import guards
from npu_compat.torch_internals import torch_private
from npu_compat.torch_internals.cards import on_card

_TAKE_A_DTYPE = (
    "sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod", "softmax", "log_softmax", "norm", "vector_norm",
    "matrix_norm",
)  # fmt: skip
# By name, in whichever of torch's modules has it. A group of dtypes is reported by any one of them.
_GIVE_A_DTYPE: dict[str, torch.dtype] = {
    **dict.fromkeys(("complex", "polar", "view_as_complex", "stft", "eig", "eigvals"), torch.complex64),
    **{name: torch.complex64 for name in torch.fft.__all__ if name.endswith(("fft", "fft2", "fftn"))},
    "float_power": torch.float64,
}
_CASTS = ("float", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool", "cfloat", "cdouble", "chalf")


def apply(edits: Edits) -> None:
    guards.start(edits)
    for name in (*_TAKE_A_DTYPE, *_GIVE_A_DTYPE):
        wrapper_of = functools.partial(_expecting, dtype=_GIVE_A_DTYPE.get(name))
        for module in (torch, torch.fft, torch.linalg, torch.special):
            if isinstance(vars(module).get(name), BuiltinFunctionType):
                torch_private.wrap_builtin(edits, module, name, wrapper_of)
        if isinstance(getattr(torch.Tensor, name, None), MethodDescriptorType):
            torch_private.wrap_tensor_method(edits, name, wrapper_of)
    for name in ("view", "reshape", "permute", "expand"):
        torch_private.wrap_tensor_method(edits, name, _reshaping)
    for name in _CASTS:
        torch_private.wrap_tensor_method(edits, name, _casting)
    torch_private.wrap_tensor_method(edits, "double", _double)
    for name in ("bincount", "reshape", "permute", "unflatten"):
        torch_private.wrap_builtin(edits, torch, name, _noticing)
    for name in ("bincount", "unflatten", "unfold"):
        torch_private.wrap_tensor_method(edits, name, _noticing)
    edits.wrap(torch, "stft", functools.partial(_expecting, dtype=torch.complex64))
    edits.wrap(torch, "set_default_dtype", _set_default_dtype)
    guards.expect(torch.get_default_dtype())


def _expecting(original: Callable[..., Any], dtype: torch.dtype | None) -> Callable[..., Any]:
    unseen, dtype_type = guards.UNSEEN, torch.dtype

    # The report comes first, because the operator may itself go on to compute in that dtype.
    def expecting(*args: Any, **kwargs: Any) -> Any:
        if kwargs or dtype or len(args) > 2:
            asked = dtype or kwargs.get("dtype") or (args[-1] if args and type(args[-1]) is dtype_type else None)
            if asked in unseen and any(map(on_card, (*args, *kwargs.values()))):
                guards.expect(asked)
        return original(*args, **kwargs)

    return expecting


def _reshaping(original: Callable[..., Any]) -> Callable[..., Any]:
    unseen, rank, tensor_type = guards.UNSEEN, guards.PLAIN_RANK, torch.Tensor

    # Models call these in every layer, so the usual case makes no further call.
    def reshaping(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and not kwargs and type(args[0]) is int and len(args) <= rank:
            return original(self, *args)
        made = original(self, *args, **kwargs)
        if type(made) is tensor_type and (made.ndim > rank or made.dtype in unseen):
            guards.notice(made)
        return made

    return reshaping


def _casting(original: Callable[..., Any]) -> Callable[..., Any]:
    unseen, tensor_type = guards.UNSEEN, torch.Tensor

    def casting(self: torch.Tensor, **kwargs: Any) -> Any:
        if not kwargs:
            made = original(self)
        elif "memory_format" in kwargs and on_card(self):  # torch_npu refuses channels_last here.
            made = torch.Tensor.to(original(self), **kwargs)
        else:
            made = original(self, **kwargs)
        if made is not self and type(made) is tensor_type and made.dtype in unseen:
            guards.notice(made)
        return made

    return casting


def _noticing(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: guards.notice(original(*args, **kwargs))


def _double(original: Callable[..., Any]) -> Callable[..., Any]:
    def double(self: torch.Tensor, **kwargs: Any) -> Any:
        if on_card(self):  # torch_npu gives float32 unless the device is named too.
            return guards.notice(torch.Tensor.to(self, self.device, torch.float64, **kwargs))
        return original(self, **kwargs)

    return double


def _set_default_dtype(original: Callable[..., None]) -> Callable[..., None]:
    def set_default_dtype(d: torch.dtype) -> None:
        original(d)
        guards.expect(d)

    return set_default_dtype
