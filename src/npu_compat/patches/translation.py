"""Turns a CUDA device into the NPU of the same index, where a function consumes one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.ascend import torch_private
from npu_compat.core.edits import Edits
from npu_compat.patches.names import npu_name

Device = torch.device
# The class's own hash, which tells every type and index apart. It is several times cheaper than reading `.type`.
device_code: Callable[[Any], int] = torch_private.original_attribute(Device, "__hash__")

_SUFFIXES = ["", *(f":{index}" for index in range(128))]
# By name and by code. Hot paths look here themselves, to save a call.
NPU_OF: dict[object, torch.device] = {}
for _suffix in _SUFFIXES:
    NPU_OF[f"cuda{_suffix}"] = NPU_OF[device_code(Device(f"cuda{_suffix}"))] = Device(f"npu{_suffix}")


def to_npu(value: Any) -> Any:
    """A CUDA device or device name as the NPU's. Anything else, ints too, is torch's to judge."""
    if type(value) is Device:
        return NPU_OF.get(device_code(value), value)
    return npu_name(value) if isinstance(value, str) else value


def on_card(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def translating(
    function: Callable[..., Any], *parameters: str, translate: Callable[[Any], Any] = to_npu
) -> Callable[..., Any]:
    """`function` with the named parameters translated, given by position, by keyword or by default."""
    declared = inspect.signature(function).parameters
    places = [name for name, parameter in declared.items() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    defaults = {name: declared[name].default for name in parameters if name in declared}
    defaults = {name: translate(value) for name, value in defaults.items() if value == "cuda"}
    positions = {name: places.index(name) if name in places else None for name in parameters}

    def translated(*args: Any, **kwargs: Any) -> Any:
        for name, position in positions.items():
            if name in kwargs:
                kwargs[name] = translate(kwargs[name])
            elif position is not None and position < len(args):
                args = (*args[:position], translate(args[position]), *args[position + 1 :])
            elif name in defaults:
                kwargs[name] = defaults[name]
        return function(*args, **kwargs)

    return translated


def translate_parameters(edits: Edits, owner: object, name: str, *parameters: str) -> None:
    """Make a function written in Python take CUDA devices in the named parameters, if this torch has it."""
    if hasattr(owner, name):
        edits.wrap(owner, name, lambda original: translating(original, *parameters))


def translating_all(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a builtin, which has no signature to read. None of its text parameters may be anything but a device."""

    def translated(*args: Any, **kwargs: Any) -> Any:
        return function(*map(to_npu, args), **{name: to_npu(value) for name, value in kwargs.items()})

    return translated
