"""Mixed precision: autocast, its queries, and loss scaling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch_npu import npu

from npu_compat.core.edits import Edits
from npu_compat.patches.devices.translation import translate_parameters, translating_all
from npu_compat.torch_internals import torch_private
from npu_compat.torch_internals.cards import on_card


def patch_autocast(edits: Edits) -> None:
    translate_parameters(edits, torch.autocast, "__init__", "device_type")
    translate_parameters(edits, torch.amp.autocast_mode, "_cast", "device_type")  # custom_fwd's cast_inputs
    # Compat: torch < 2.10. Its torch_npu does not list float32 as an autocast dtype, so autocast switches itself off.
    # https://github.com/Ascend/pytorch/blob/v7.2.0-pytorch2.7.1/torch_npu/npu/autocast_utils.py#L8
    edits.wrap(npu, "get_amp_supported_dtype", lambda original: lambda: [*dict.fromkeys([*original(), torch.float32])])
    get_dtype, set_dtype = torch.get_autocast_dtype, torch.set_autocast_dtype
    wrappers: dict[str, Callable[[Any], Callable[..., Any]]] = {
        "get_autocast_dtype": translating_all,
        "set_autocast_dtype": translating_all,
        "is_autocast_enabled": _defaulting_to_the_card(arguments=1),
        "set_autocast_enabled": _defaulting_to_the_card(arguments=2),
        "get_autocast_gpu_dtype": lambda original: lambda: get_dtype("npu"),
        "set_autocast_gpu_dtype": lambda original: lambda dtype: set_dtype("npu", dtype),
    }
    for name, wrapper_of in wrappers.items():
        torch_private.wrap_builtin(edits, torch, name, wrapper_of)


def _defaulting_to_the_card(arguments: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Called without a device type, these functions mean CUDA, so the wrapper supplies "npu"."""

    def wrapper_of(original: Callable[..., Any]) -> Callable[..., Any]:
        translated = translating_all(original)

        def with_a_device(*args: Any, **kwargs: Any) -> Any:
            if len(args) + len(kwargs) < arguments:
                return original("npu", *args, **kwargs)
            return translated(*args, **kwargs)

        return with_a_device

    return wrapper_of


def patch_loss_scaling(edits: Edits) -> None:
    translate_parameters(edits, torch.amp.GradScaler, "__init__", "device")
    for name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"):
        torch_private.wrap_builtin(edits, torch, name, _honouring_the_loss_scale)


def _honouring_the_loss_scale(original: Callable[..., None]) -> Callable[..., None]:
    """torch_npu's fused optimizers accept `grad_scale` and `found_inf`, and use neither."""

    # https://github.com/Ascend/op-plugin/blob/517f2e7/op_plugin/ops/opapi/FusedAdamWKernelNpuOpApi.cpp#L34
    def step(params: Any, grads: Any, *args: Any, **kwargs: Any) -> None:
        if params and on_card(params[0]):
            scale, overflowed = kwargs.pop("grad_scale", None), kwargs.pop("found_inf", None)
            if overflowed is not None and overflowed.item():
                return
            if scale is not None:
                torch._foreach_div_(grads, scale.reshape(()))
        original(params, grads, *args, **kwargs)

    return step
