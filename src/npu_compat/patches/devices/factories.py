"""``device="cuda"`` in every function that makes a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.patches.devices.translation import NPU_OF, Device, device_code, to_npu
from npu_compat.patches.operators import channels_last, rare_tensors
from npu_compat.patches.operators.rare_tensors import PLAIN_RANK, WATCHED
from npu_compat.torch_internals import dispatcher, torch_private
from npu_compat.torch_internals.torch_private import in_function_mode

# These are bound by hand in torch, so no operator's schema names them.
_WITHOUT_SCHEMA = {"asarray", "new", "new_tensor"}
# These have the dtype that is asked for, or else a default. Their size is the last of their positional arguments.
_SIZED = {"empty", "zeros", "ones", "rand", "randn", "randint", "new_empty", "new_zeros", "new_ones"}
_SEQUENCES = (tuple, list)


def apply(edits: Edits) -> None:
    for name in sorted(dispatcher.operators_with_a_device_keyword() | _WITHOUT_SCHEMA):
        wrapper_of = functools.partial(_factory, is_sized=name in _SIZED)
        module, short = (torch.fft, name.removeprefix("fft_")) if name.startswith("fft_") else (torch, name)
        if isinstance(vars(module).get(short), BuiltinFunctionType):
            torch_private.wrap_builtin(edits, module, short, wrapper_of)
        elif name.startswith("new") and hasattr(torch.Tensor, name):
            torch_private.wrap_tensor_method(edits, name, wrapper_of)


def _factory(original: Callable[..., Any], is_sized: bool) -> Callable[..., Any]:
    npu_of, tensor_type, name = NPU_OF.get, torch.Tensor, original.__name__
    copies_a_dtype = name.startswith("new") or name.endswith("_like")
    size_place = -1 if is_sized or name == "normal" else -2 if name in ("full", "new_full") else 0

    # Every tensor that a program makes passes here, so the usual cases make no further call.
    def factory(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            device = kwargs["device"]
            if type(device) is Device:
                kwargs["device"] = npu_of(device_code(device), device)
            else:
                kwargs["device"] = npu_of(device, device) if type(device) is str else to_npu(device)
            if copies_a_dtype:
                return _unusual(original, size_place, args, kwargs)
        if size_place:
            size = args[size_place] if -size_place <= len(args) <= PLAIN_RANK else None
            if type(size) is not int and not (isinstance(size, _SEQUENCES) and len(size) <= PLAIN_RANK):
                return _unusual(original, size_place, args, kwargs)
        if not kwargs:
            made = original(*args)  # torch parses even an empty dict slowly.
        elif "memory_format" in kwargs or ("dtype" in kwargs and kwargs["dtype"] in WATCHED):
            return _unusual(original, size_place, args, kwargs)
        else:
            made = original(*args, **kwargs)
        if is_sized or type(made) is not tensor_type or in_function_mode():
            return made
        return rare_tensors.record(made) if made.dtype in WATCHED or made.ndim > PLAIN_RANK else made

    return factory


def _unusual(original: Callable[..., Any], size_place: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The dtype and the rank are recorded first, because the card may refuse to fill such a tensor."""
    with torch_private.no_torch_function():
        model = args[0] if args and isinstance(args[0], torch.Tensor) else None
        dtype, rank = kwargs.get("dtype") or getattr(model, "dtype", None), getattr(model, "ndim", 0)
        is_for_a_card = channels_last.may_reach_card(args, kwargs)
    if size_place:
        sizes = [value for value in (*args, kwargs.get("size")) if isinstance(value, _SEQUENCES)]
        rank = len(sizes[0]) if sizes else len(args) - (model is not None)
    if is_for_a_card:
        rare_tensors.expect(dtype)
        rare_tensors.expect_rank(rank)
    made = channels_last.call(original, args, kwargs) if "memory_format" in kwargs else original(*args, **kwargs)
    return rare_tensors.record(made)
