"""Direct calls of ``torch.ops.aten``, which exported programs and fx graphs make, and which pass no other wrapper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.patches.devices.translation import Device, to_npu
from npu_compat.patches.operators import channels_last, rare_tensors
from npu_compat.patches.operators.rare_tensors import PLAIN_RANK, WATCHED
from npu_compat.torch_internals import torch_private


def apply(edits: Edits) -> None:
    for owner in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
        edits.wrap(owner, "__call__", _call)


def _call(original: Callable[..., Any]) -> Callable[..., Any]:
    tensor_type, in_function_mode = torch.Tensor, torch_private.in_function_mode

    def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if operator.__module__ != "torch._ops.aten":
            return original(operator, *args, **kwargs)
        if kwargs or operator.__name__.startswith("to"):  # Only `to` takes a device or a dtype to cast to by position.
            args, kwargs = _translated(args, kwargs)
            if kwargs.get("dtype") is torch.float64 and operator.__name__.startswith("_to_copy"):
                kwargs["device"] = kwargs.get("device") or args[0].device  # Without one, torch_npu gives float32.
        made = original(operator, *args, **kwargs)
        if type(made) is tensor_type and not in_function_mode() and (made.dtype in WATCHED or made.ndim > PLAIN_RANK):
            rare_tensors.record(made)
        return made

    return call


def _translated(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(to_npu(value) if type(value) in (Device, str) else value for value in args)
    if "device" in kwargs:
        kwargs["device"] = to_npu(kwargs["device"])
    for value in (*args, kwargs.get("dtype")):
        if type(value) is torch.dtype and value in WATCHED and channels_last.may_reach_card(args, kwargs):
            torch.npu._lazy_init()  # type: ignore[attr-defined]  # The guards wait for the first use of a card.
            rare_tensors.expect(value)
    return args, kwargs
