"""``.to("cuda")``, ``.cuda()`` and the other ways to move a tensor, a module or a storage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.patches.devices.translation import (
    NPU_OF,
    Device,
    device_code,
    to_npu,
    translate_parameters,
    translating_all,
)
from npu_compat.patches.operators import channels_last, rare_tensors
from npu_compat.patches.operators.rare_tensors import PLAIN_RANK
from npu_compat.torch_internals import torch_private
from npu_compat.torch_internals.cards import on_card

_NOT_GIVEN: Any = object()


def apply(edits: Edits) -> None:
    torch_private.wrap_tensor_method(edits, "to", _to)
    torch_private.wrap_tensor_method(edits, "cuda", _cuda)
    torch_private.wrap_tensor_method(edits, "contiguous", _in_a_memory_format)
    torch_private.wrap_tensor_method(edits, "clone", _in_a_memory_format)
    for name in ("pin_memory", "is_pinned"):
        torch_private.wrap_tensor_method(edits, name, translating_all)
    edits.wrap(torch._C._nn, "_parse_to", translating_all)  # Module.to parses its arguments with this function.
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        edits.wrap(storage, "cuda", _storage_cuda)
        for name in ("to", "pin_memory", "is_pinned"):
            translate_parameters(edits, storage, name, "device")


def _to(original: Callable[..., Any]) -> Callable[..., Any]:
    npu_of, tensor_type, dtype_type, watched = NPU_OF.get, torch.Tensor, torch.dtype, rare_tensors.WATCHED

    # Models call this in every layer, so the usual cases make no further call. They also name their keywords, because
    # unpacking a dict costs as much as the rest of the wrapper.
    def to(self: torch.Tensor, target: Any = _NOT_GIVEN, second: Any = _NOT_GIVEN, /, *rest: Any, **kwargs: Any) -> Any:
        kind = type(target)
        if kind is Device:
            target = npu_of(device_code(target), target)
        elif kind is str:
            target = npu_of(target, target)
        elif kind is dtype_type:
            if second is not _NOT_GIVEN or kwargs or target in watched:
                return _unusual_to(original, self, (target, second, *rest), kwargs)
        elif kind is not tensor_type and (target is not _NOT_GIVEN or not kwargs):
            return _unusual_to(original, self, (to_npu(target), second, *rest), kwargs)
        if not kwargs:
            if second is _NOT_GIVEN:
                moved = original(self, target)
            elif rest or second in watched:
                return _unusual_to(original, self, (target, second, *rest), kwargs)
            else:
                moved = original(self, target, second)
        elif target is _NOT_GIVEN:
            device, dtype = kwargs.get("device"), kwargs.get("dtype")
            if dtype in watched:
                return _unusual_to(original, self, (), kwargs)
            if type(device) is Device and len(kwargs) == 2 and dtype is not None:
                moved = original(self, device=npu_of(device_code(device), device), dtype=dtype)
            elif type(device) is Device and "memory_format" not in kwargs:
                kwargs["device"] = npu_of(device_code(device), device)
                moved = original(self, **kwargs)
            elif dtype is not None and len(kwargs) == 1:
                moved = original(self, dtype=dtype)
            else:
                return _unusual_to(original, self, (), kwargs)
        elif second is _NOT_GIVEN and len(kwargs) == 1 and "non_blocking" in kwargs:
            moved = original(self, target, non_blocking=kwargs["non_blocking"])
        elif rest or second in watched or "memory_format" in kwargs or kwargs.get("dtype") in watched:
            return _unusual_to(original, self, (target, second, *rest), kwargs)
        elif second is _NOT_GIVEN:
            moved = original(self, target, **kwargs)
        else:
            moved = original(self, target, second, **kwargs)
        if moved is not self and type(moved) is tensor_type and (moved.dtype in watched or moved.ndim > PLAIN_RANK):
            rare_tensors.record(moved)
        return moved

    return to


def _unusual_to(original: Callable[..., Any], tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args = tuple(argument for argument in args if argument is not _NOT_GIVEN)
    dtype = kwargs.get("dtype")
    for argument in args:
        dtype = argument if type(argument) is torch.dtype else dtype
    if dtype in rare_tensors.FLOAT8 and on_card(tensor):  # The cast itself needs the guard.
        rare_tensors.expect(dtype)
    device = kwargs.get("device")
    if device is not None:
        kwargs["device"] = to_npu(device)
    elif "tensor" not in kwargs and _needs_its_device_named(tensor, args, kwargs):
        if not args:
            kwargs["device"] = tensor.device
        elif args[0] is None or isinstance(args[0], torch.dtype | type):
            args = (tensor.device, *args[args[0] is None :])
    if "memory_format" in kwargs:
        moved = channels_last.call(original, (tensor, *args), kwargs)
    else:
        moved = original(tensor, *args, **kwargs)
    return moved if moved is tensor else rare_tensors.record(moved)


def _needs_its_device_named(tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """In a cast that names no device, torch_npu narrows float64, and its older releases also ignore `copy`."""
    # https://github.com/Ascend/pytorch/blob/v7.2.0-pytorch2.7.1/torch_npu/csrc/aten/common/ToKernelNpu.cpp#L160
    after_device = args[1:] if args and args[0] is None else args
    dtype = after_device[0] if after_device else kwargs.get("dtype")
    if (dtype is torch.float64 or dtype is float) and rare_tensors.is_on() and on_card(tensor):
        if not torch.jit.is_tracing():
            return True
        rare_tensors.expect(dtype)  # A trace would be tied to a named device, so the guard of the cast does the work.
    return bool(kwargs.get("copy") or any(after_device[2:3])) and on_card(tensor)


def _card(device: Any) -> torch.device:
    """What ``.cuda(device)`` means."""
    if device is None:
        return NPU_OF["cuda"]
    card = torch.device("npu", device) if isinstance(device, int) else torch.device(to_npu(device))
    if card.type != "npu":
        raise RuntimeError(f"Invalid device, must be cuda device, but got {card}")
    return to_npu(card)  # type: ignore[no-any-return]


def _cuda(original: Callable[..., Any]) -> Callable[..., Any]:
    def cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        # A subclass may define `to` by calling `cuda`, so calling self.to here could recurse for ever.
        return torch.Tensor.to(self, _card(device), non_blocking=non_blocking, **kwargs)

    return cuda


def _storage_cuda(original: Callable[..., Any]) -> Callable[..., Any]:
    def cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return self.npu(_card(device), non_blocking)

    return cuda


def _in_a_memory_format(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: torch.Tensor, *, memory_format: Any = None) -> Any:
        if memory_format is None:
            return original(self)
        return channels_last.call(original, (self,), {"memory_format": memory_format})

    return method
