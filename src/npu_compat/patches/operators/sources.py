"""Wraps the functions, other than ``.to`` and the factories, whose result can have a rare dtype or rank."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.patches.operators import rare_tensors
from npu_compat.patches.operators.rare_tensors import PLAIN_RANK, WATCHED, record
from npu_compat.torch_internals import torch_private
from npu_compat.torch_internals.cards import on_card
from npu_compat.torch_internals.torch_private import in_function_mode

# Each of these names is wrapped in whichever of torch's modules has it, and as a method of Tensor.
_TAKE_A_DTYPE = (
    "sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod", "softmax", "log_softmax", "norm", "vector_norm",
    "matrix_norm",
)  # fmt: skip
GIVE_A_DTYPE: dict[str, torch.dtype] = {
    **dict.fromkeys(("complex", "polar", "view_as_complex", "stft", "eig", "eigvals"), torch.complex64),
    **{name: torch.complex64 for name in vars(torch.fft) if name.endswith(("fft", "fft2", "fftn"))},
    "float_power": torch.float64,
}
# A complex number, or a float64 scalar on the CPU, can give its dtype to the result of these.
_ARITHMETIC = ("add", "sub", "subtract", "rsub", "mul", "multiply", "div", "divide", "true_divide", "pow", "ldexp")
_ADD_DIMENSIONS = ("unsqueeze", "unflatten", "unfold", "stack", "as_strided")
_OPERATOR_METHODS = ("__add__", "__radd__", "__sub__", "__mul__", "__rmul__", "__truediv__")
_CASTS = ("float", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool", "cfloat", "cdouble", "chalf")


def apply(edits: Edits) -> None:
    rare_tensors.start(edits)
    edits.defer(functools.partial(_start_guards, edits))
    for name in (*_TAKE_A_DTYPE, *GIVE_A_DTYPE):
        _wrap_everywhere(edits, name, functools.partial(_expecting, dtype=GIVE_A_DTYPE.get(name)))
    for name in (*_ARITHMETIC, *_ADD_DIMENSIONS):
        _wrap_everywhere(edits, name, _recording)
    for name in ("view", "reshape", "permute", "expand"):
        _wrap_everywhere(edits, name, _reshaping)
    for name in ("repeat", "tile", "broadcast_to"):
        _wrap_everywhere(edits, name, _repeating)
    _wrap_everywhere(edits, "kron", _kron)
    _wrap_everywhere(edits, "matmul", _recording_ranks)
    torch_private.wrap_tensor_method(edits, "__matmul__", _matmul_method)
    for name in _OPERATOR_METHODS:
        torch_private.wrap_tensor_method(edits, name, _operator_method)
    # torch builds this method from the unwrapped `pow`. Its other Python operator methods call what is wrapped above.
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_tensor.py#L1124
    as_operator = torch._tensor._handle_torch_function_and_wrap_type_error_to_not_implemented
    torch_private.wrap_tensor_method(edits, "__pow__", lambda original: as_operator(torch.Tensor.pow))
    for name in _CASTS:
        torch_private.wrap_tensor_method(edits, name, _casting)
    torch_private.wrap_tensor_method(edits, "double", _double)
    edits.wrap(torch, "stft", functools.partial(_expecting, dtype=torch.complex64))
    edits.wrap(torch, "set_default_dtype", _set_default_dtype)
    rare_tensors.expect(torch.get_default_dtype())


def _start_guards(edits: Edits) -> None:
    from npu_compat.patches.operators import guards

    guards.start(edits)


def _wrap_everywhere(edits: Edits, name: str, wrapper_of: Callable[[Any], Callable[..., Any]]) -> None:
    for module in (torch, torch.fft, torch.linalg, torch.special):
        if isinstance(vars(module).get(name), BuiltinFunctionType):
            torch_private.wrap_builtin(edits, module, name, wrapper_of)
    method = getattr(torch.Tensor, name, None)
    if isinstance(method, MethodDescriptorType) or name == "unflatten":
        torch_private.wrap_tensor_method(edits, name, wrapper_of)


# Models call the wrappers below in every layer, so their usual cases make no further call. A torch function
# mode would see them read the result. It calls the wrapper again with itself switched off, and that call reads it.


def _expecting(original: Callable[..., Any], dtype: torch.dtype | None) -> Callable[..., Any]:
    dtype_type = torch.dtype

    # The dtype is recorded first, because the operator may itself go on to compute in it.
    def expecting(*args: Any, **kwargs: Any) -> Any:
        if kwargs or dtype or len(args) > 2:
            asked = dtype or kwargs.get("dtype") or (args[-1] if args and type(args[-1]) is dtype_type else None)
            if asked in WATCHED and any(map(on_card, (*args, *kwargs.values()))):
                rare_tensors.expect(asked)
        return original(*args, **kwargs) if kwargs else original(*args)

    return expecting


def _recording(original: Callable[..., Any]) -> Callable[..., Any]:
    tensor_type = torch.Tensor

    def recording(*args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs) if kwargs else original(*args)
        if type(made) is tensor_type and not in_function_mode() and (made.dtype in WATCHED or made.ndim > PLAIN_RANK):
            record(made)
        return made

    return recording


def _operator_method(original: Callable[..., Any]) -> Callable[..., Any]:
    tensor_type, unusual = torch.Tensor, _recording(_recording_ranks(original))

    def operator_method(self: torch.Tensor, other: Any) -> Any:
        if type(self) is not tensor_type or in_function_mode() or self.ndim > PLAIN_RANK:
            return unusual(self, other)
        if type(other) is tensor_type and other.ndim > PLAIN_RANK:
            return unusual(self, other)
        made = original(self, other)
        return record(made) if type(made) is tensor_type and made.dtype in WATCHED else made

    return operator_method


def _matmul_method(original: Callable[..., Any]) -> Callable[..., Any]:
    tensor_type, unusual = torch.Tensor, _recording_ranks(original)

    def matmul_method(self: torch.Tensor, other: Any) -> Any:
        if type(self) is not tensor_type or type(other) is not tensor_type or in_function_mode():
            return unusual(self, other)
        return unusual(self, other) if self.ndim > PLAIN_RANK or other.ndim > PLAIN_RANK else original(self, other)

    return matmul_method


def _recording_ranks(original: Callable[..., Any]) -> Callable[..., Any]:
    tensor_type = torch.Tensor

    # The operands are recorded first, because no wrapper sees the dimensions that an index adds with None.
    def recording_ranks(*args: Any, **kwargs: Any) -> Any:
        for operand in args:
            if type(operand) is tensor_type and not in_function_mode() and operand.ndim > PLAIN_RANK:
                record(operand)
        return original(*args, **kwargs) if kwargs else original(*args)

    return recording_ranks


def _reshaping(original: Callable[..., Any]) -> Callable[..., Any]:
    recording, usual_lengths = _recording(original), frozenset(range(2, PLAIN_RANK + 2))

    def reshaping(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) in usual_lengths and type(args[1]) is int:
            return original(*args)
        return recording(*args, **kwargs)

    return reshaping


def _repeating(original: Callable[..., Any]) -> Callable[..., Any]:
    # The rank is recorded first, because the card may refuse to fill such a tensor.
    def repeating(*args: Any, **kwargs: Any) -> Any:
        rest = (*args[1:], *kwargs.values())
        sizes = rest[0] if rest and isinstance(rest[0], tuple | list) else rest
        if len(sizes) > PLAIN_RANK and any(map(on_card, args)):
            rare_tensors.expect_rank(len(sizes))
        return original(*args, **kwargs) if kwargs else original(*args)

    return repeating


def _kron(original: Callable[..., Any]) -> Callable[..., Any]:
    def kron(*args: Any, **kwargs: Any) -> Any:
        with torch_private.no_torch_function():
            for factor in filter(on_card, (*args, *kwargs.values())):
                rare_tensors.expect_rank(2 * factor.ndim)  # torch multiplies views of twice the rank.
        return original(*args, **kwargs)

    return kron


def _casting(original: Callable[..., Any]) -> Callable[..., Any]:
    tensor_type = torch.Tensor

    def casting(self: torch.Tensor, *, memory_format: Any = None) -> Any:
        if memory_format is None:
            made = original(self)
        elif on_card(self):  # torch_npu refuses channels_last here.
            made = torch.Tensor.to(original(self), memory_format=memory_format)
        else:
            made = original(self, memory_format=memory_format)
        if made is not self and type(made) is tensor_type and made.dtype in WATCHED:
            record(made)
        return made

    return casting


def _double(original: Callable[..., Any]) -> Callable[..., Any]:
    def double(self: torch.Tensor, **kwargs: Any) -> Any:
        if on_card(self):  # torch_npu gives float32, which the wrapper of `to` prevents.
            return torch.Tensor.to(self, torch.float64, **kwargs)
        return original(self, **kwargs)

    return double


def _set_default_dtype(original: Callable[..., None]) -> Callable[..., None]:
    def set_default_dtype(d: torch.dtype) -> None:
        original(d)
        rare_tensors.expect(d)

    return set_default_dtype
