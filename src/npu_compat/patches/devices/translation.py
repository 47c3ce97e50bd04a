"""Turns a CUDA device into the NPU of the same index, where a function consumes one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.core.table import Lost
from npu_compat.patches.devices.names import npu_name
from npu_compat.torch_internals import torch_private

Device = torch.device
# torch.device's unpatched hash is unique for each type and index, and several times cheaper to read than `.type`.
device_code: Callable[[Any], int] = torch_private.original_attribute(Device, "__hash__")

_SUFFIXES = ["", *(f":{index}" for index in range(128))]
# The NPU for each CUDA device, keyed by name and by device_code. Hot paths read it directly, to save a call.
NPU_OF: dict[object, torch.device] = {}
for _suffix in _SUFFIXES:
    NPU_OF[f"cuda{_suffix}"] = NPU_OF[device_code(Device(f"cuda{_suffix}"))] = Device(f"npu{_suffix}")


def to_npu(value: Any) -> Any:
    """A CUDA device or device name as the NPU's. Any other value, a bare index too, is returned unchanged."""
    if type(value) is Device:
        return NPU_OF.get(device_code(value), value)
    return npu_name(value) if isinstance(value, str) else value


def translating(
    function: Callable[..., Any], *parameters: str, translate: Callable[[Any], Any] = to_npu
) -> Callable[..., Any]:
    """`function` with the named parameters translated, given by position, by keyword or by default."""
    declared = inspect.signature(function).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    if not takes_any_keyword and (missing := [name for name in parameters if name not in declared]):
        raise Lost(f"{function.__name__} has no parameter {missing[0]!r}")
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
    """Make a function written in Python take CUDA devices in the named parameters."""
    if not hasattr(owner, name):
        raise Lost(f"{getattr(owner, '__name__', owner)} has no {name}")
    edits.wrap(owner, name, lambda original: translating(original, *parameters))


def translating_all(function: Callable[..., Any]) -> Callable[..., Any]:
    """Translate every argument of a builtin, which has no signature. Each of its strings must name a device."""

    def translated(*args: Any, **kwargs: Any) -> Any:
        return function(*map(to_npu, args), **{name: to_npu(value) for name, value in kwargs.items()})

    return translated
