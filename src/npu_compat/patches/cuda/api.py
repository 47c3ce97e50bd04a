"""Points ``torch.cuda`` and its submodules at the NPU."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch_npu import npu

from npu_compat.core import signatures
from npu_compat.core.callers import sees_cuda
from npu_compat.core.edits import Edits
from npu_compat.patches.cuda import inventory
from npu_compat.patches.cuda.answers import ANSWERS, set_allocator_settings
from npu_compat.patches.devices.translation import to_npu, translate_parameters

Fate = Literal["mapped", "kept", "no-op", "error"]


class Entry(NamedTuple):
    module: ModuleType
    submodule: str
    name: str
    key: str  # The name in the tables: "nvtx.mark", or just "synchronize" if torch.cuda exports it too.
    fate: Fate


def entries() -> Iterator[Entry]:
    """Each public name of this torch's ``torch.cuda``, and what becomes of it."""
    for submodule in inventory.MODULES:
        module = sys.modules.get(f"torch.cuda.{submodule}".rstrip("."))
        if module is None:  # Each version of torch has only some of the submodules and names.
            continue
        for name in (*_public_names(module), *inventory.UNLISTED.get(submodule, ())):
            if not hasattr(module, name) or isinstance(getattr(module, name), ModuleType):
                continue
            is_shared = submodule in ("", "graphs", "green_contexts", "memory", "random", "streams")
            key = name if is_shared or name in inventory.KEPT else f"{submodule}.{name}"
            yield Entry(module, submodule, name, key, _fate(key, is_shared))


def _public_names(module: ModuleType) -> list[str]:
    listed = getattr(module, "__all__", None)
    return listed or [name for name, value in vars(module).items() if name[0] != "_" and _is_of_torch(value)]


def _is_of_torch(value: object) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).startswith("torch.cuda")


def _fate(key: str, may_be_in_torch_npu: bool) -> Fate:
    if key in inventory.KEPT:
        return "kept"
    if key in inventory.NO_OPS:
        return "no-op"
    return "mapped" if key in ANSWERS or (may_be_in_torch_npu and _npu_home(key)) else "error"


def _npu_home(key: str) -> Any:
    name = inventory.RENAMED.get(key, key)
    return next((home for home in (npu, npu.memory) if hasattr(home, name)), None)


def apply(edits: Edits) -> None:
    replacements: dict[int, object] = {}  # A function with several names gets one replacement for all of them.
    for entry in list(entries()):
        original = getattr(entry.module, entry.name)
        is_tensor_type = not entry.submodule and entry.name.endswith("Tensor")  # legacy_types.py patches these.
        if entry.fate != "kept" and not is_tensor_type:
            if id(original) not in replacements:
                replacements[id(original)] = _replacement(entry, original)
            edits.set(entry.module, entry.name, replacements[id(original)])
    translate_parameters(edits, npu.device, "__init__", "device")  # Stream(device) calls npu.device too.
    edits.wrap(
        torch.cuda._utils, "_get_device_index", lambda original: _calling(npu.utils, "_get_device_index", original)
    )
    if hasattr(torch._C, "_accelerator_setAllocatorSettings"):  # Compat: torch < 2.10. It lacks this name.
        edits.wrap(
            torch._C, "_accelerator_setAllocatorSettings", lambda original: lambda env: set_allocator_settings(env)
        )
    # Defining a jiterator function is harmless, and torch's own test tables do it on import. Only calling one fails.
    edits.wrap(torch.cuda.jiterator._JittedFunction, "__call__", lambda original: _refusal("jiterator", "", original))
    edits.wrap(torch.backends.cuda, "is_built", lambda original: _question(lambda: True, original))


def _replacement(entry: Entry, original: Any) -> Any:
    if entry.fate == "error":
        return _refusal(entry.submodule, entry.name, original)
    replacement = inventory.NO_OPS.get(entry.key) or ANSWERS.get(entry.key)
    if replacement is None:
        home, name = _npu_home(entry.key), inventory.RENAMED.get(entry.key, entry.key)
        replacement = getattr(home, name)
        if isinstance(replacement, FunctionType):
            replacement = _calling(home, name, original)
    if not isinstance(replacement, FunctionType):
        return replacement
    if entry.key in inventory.QUESTIONS:
        return signatures.wraps(original)(_question(replacement, original))
    return signatures.wraps(original)(lambda *args, **kwargs: replacement(*args, **kwargs))


def _question(answer: Callable[[], Any], original: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: answer() if sees_cuda() else original()


def _parameter_names(function: Any) -> tuple[str, ...]:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return code.co_varnames[: code.co_argcount] if code else ()


def _calling(home: Any, name: str, original: Any) -> Callable[..., Any]:
    """Calls torch_npu's function, which may have other names for its device parameters."""
    theirs = _parameter_names(getattr(home, name))
    pairs = zip(_parameter_names(original), theirs, strict=False)
    keywords = {ours: other for ours, other in pairs if "device" in ours and ours not in theirs}
    is_device = ["device" in parameter for parameter in _parameter_names(original)]

    def call(*args: Any, **kwargs: Any) -> Any:
        args = (
            *(to_npu(value) if device else value for value, device in zip(args, is_device, strict=False)),
            *args[len(is_device) :],
        )
        kwargs = {keywords.get(key, key): to_npu(value) if "device" in key else value for key, value in kwargs.items()}
        # The function is looked up at each call, since a library may wrap it later.
        return getattr(home, name)(*args, **kwargs)

    return call


def _refusal(submodule: str, name: str, original: Any) -> Any:
    remedy = inventory.REMEDIES.get(name) or inventory.REMEDIES.get(submodule) or inventory.DEFAULT_REMEDY
    message = (
        f"{'.'.join(filter(None, ('torch.cuda', submodule, name)))} has no counterpart in this torch_npu. {remedy}"
    )

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(message)

    if isinstance(original, type):
        return type(name, (), {"__new__": refuse, "__module__": original.__module__, "__doc__": message})
    return signatures.wraps(original)(refuse)
