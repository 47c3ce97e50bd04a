"""``device="cuda"`` in every function that makes a tensor."""

from __future__ import annotations

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch

from npu_compat.ascend import rules
from npu_compat.core.edits import Edits
from npu_compat.patches.devices.translation import NPU_OF, Device, device_code, to_npu
from npu_compat.patches.operators import channels_last, guards
from npu_compat.torch_internals import dispatcher, torch_private

# These are bound by hand in torch, so no operator's schema names them.
_WITHOUT_SCHEMA = {"asarray", "new", "new_tensor"}


def apply(edits: Edits) -> None:
    for name in sorted(dispatcher.operators_with_a_device_keyword() | _WITHOUT_SCHEMA):
        module, short = (torch.fft, name.removeprefix("fft_")) if name.startswith("fft_") else (torch, name)
        if isinstance(vars(module).get(short), BuiltinFunctionType):
            torch_private.wrap_builtin(edits, module, short, _factory)
        if name.startswith("new") and hasattr(torch.Tensor, name):
            torch_private.wrap_tensor_method(edits, name, _factory)


def _factory(original: Callable[..., Any]) -> Callable[..., Any]:
    npu_of, tensor_type, unseen, rank = NPU_OF.get, torch.Tensor, guards.UNSEEN, guards.PLAIN_RANK

    # Every tensor that a program makes passes here, so the usual cases make no further call.
    def factory(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            device = kwargs.get("device")
            if type(device) is str:
                kwargs["device"] = npu_of(device, device)
            elif type(device) is Device:
                kwargs["device"] = npu_of(device_code(device), device)
            elif device is not None:
                kwargs["device"] = to_npu(device)
            if kwargs.get("dtype") in unseen and channels_last.may_reach_card(args, kwargs):
                guards.expect(kwargs["dtype"])
        try:
            made = (
                channels_last.call(original, args, kwargs) if "memory_format" in kwargs else original(*args, **kwargs)
            )
        except RuntimeError:
            # A card refuses to fill a tensor of many dimensions. Counting them beforehand would slow every call.
            if not guards.expect_rank(sum(type(size) is int for size in rules.leaves([*args, kwargs.get("size")]))):
                raise
            return factory(*args, **kwargs)
        if type(made) is tensor_type and (made.dtype in unseen or made.ndim > rank):
            guards.notice(made)
        return made

    return factory
