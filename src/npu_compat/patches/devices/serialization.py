"""Files that travel: ``torch.load`` opens what a GPU wrote, and what a job saves opens without torch_npu."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.patches.devices.names import Alias, npu_name
from npu_compat.patches.devices.translation import to_npu, translating
from npu_compat.torch_internals import torch_private

_FORMAT_MODULE = "torch_npu.npu._format"


def apply(edits: Edits) -> None:
    # torch_npu has its own copy of torch.load, so the patch goes into the two helpers that both copies call.
    edits.wrap(
        torch.serialization,
        "default_restore_location",
        lambda original: translating(original, "location", translate=_location),
    )
    edits.wrap(
        torch.serialization,
        "_get_restore_location",
        lambda original: translating(original, "map_location", translate=_for_either_tag),
    )
    # pickle, and so all_gather_object, uses the older file format, whose reader and writer torch_npu does not serve.
    edits.wrap(torch.UntypedStorage, "_write_file", _writing_from_the_host)
    edits.wrap(torch.UntypedStorage, "_set_from_file", _reading_on_the_host)
    edits.wrap(torch, "load", _leaving_old_files_to_torch)
    _allow_torch_npus_names(edits)


def _allow_torch_npus_names(edits: Edits) -> None:
    """Some releases of torch_npu store a tensor as a call of its own function, which others refuse to load."""
    # https://github.com/Ascend/pytorch/blob/v7.2.0-pytorch2.7.1/torch_npu/utils/storage.py#L65
    if _FORMAT_MODULE not in sys.modules:  # Compat: torch < 2.6. Its torch_npu has no class for a format's number.
        module = ModuleType(_FORMAT_MODULE)
        vars(module)["Format"] = type("Format", (int,), {"__module__": _FORMAT_MODULE})
        edits.set_item(sys.modules, _FORMAT_MODULE, module)
    names = [sys.modules[_FORMAT_MODULE].Format, sys.modules["torch_npu.utils.storage"]._rebuild_npu_tensor]
    allowed = torch.serialization.safe_globals([n for n in names if n not in torch.serialization.get_safe_globals()])
    allowed.__enter__()
    edits.on_undo(lambda: allowed.__exit__(None, None, None))


def patch_saving(edits: Edits) -> None:
    # Plain torch has no device type "npu", so a card's device is stored under CUDA's name.
    edits.set_item(copyreg.dispatch_table, torch.device, _reduce_device)  # type: ignore[attr-defined]
    torch_private.set_on_c_class(edits, torch.device, "__copy__", lambda device: device)
    torch_private.set_on_c_class(edits, torch.device, "__deepcopy__", lambda device, memo: device)
    # Loading a generator, or a wrapper subclass such as DTensor, hands the stored device straight to C++.
    edits.set_item(copyreg.dispatch_table, torch._C.Generator, _reduce_generator)  # type: ignore[attr-defined]
    edits.wrap(torch._utils, "_get_restore_location", lambda original: lambda device: to_npu(original(device)))
    if torch.Tensor.__reduce_ex__.__module__.startswith("torch_npu"):
        edits.wrap(torch.Tensor, "__reduce_ex__", _without_naming_torch_npu)


def _reduce_device(device: torch.device) -> Any:
    constructor, (kind, *index) = device.__reduce__()  # type: ignore[misc]
    return constructor, ("cuda" if kind == "npu" else kind, *index)


def _reduce_generator(generator: torch.Generator) -> Any:
    return torch.Generator, *generator.__reduce__()[1:]


def _without_naming_torch_npu(original: Callable[..., Any]) -> Callable[..., Any]:
    # Compat: torch < 2.10. Its torch_npu may store a tensor as a call into itself, which loses shared storage.

    def reduce(self: Any, protocol: int) -> Any:
        state = torch._utils._get_obj_state(self)
        if state:  # torch_npu leaves these to torch's own code.
            return original(self, protocol)
        if type(self) is torch.Tensor:
            return self._reduce_ex_internal(protocol)
        if torch.overrides.has_torch_function_unary(self):
            return torch.overrides.handle_torch_function(torch.Tensor.__reduce_ex__, (self,), self, protocol)
        rebuild, arguments = self._reduce_ex_internal(protocol)
        return torch._tensor._rebuild_from_type_v2, (rebuild, type(self), arguments, state)

    return reduce


def _leaving_old_files_to_torch(original: Callable[..., Any]) -> Callable[..., Any]:
    # Compat: torch < 2.13. Its torch_npu loads the older format onto the CPU, wherever it was saved or asked for.
    # https://github.com/Ascend/pytorch/blob/v7.2.0-pytorch2.7.1/torch_npu/utils/serialization.py#L283

    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.serialization._open_file_like(f, "rb") as file:
            is_current_format = torch.serialization._is_zipfile(file)
        return (original if is_current_format else torch.serialization.load)(f, *args, **kwargs)

    return load


def _writing_from_the_host(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: original(self.cpu() if self.device.type == "npu" else self, *args)


def _reading_on_the_host(original: Callable[..., Any]) -> Callable[..., Any]:
    def set_from_file(self: Any, *args: Any) -> Any:
        if self.device.type != "npu":
            return original(self, *args)
        return self.copy_(original(torch.UntypedStorage(self.nbytes()), *args))

    return set_from_file


def _location(location: Any) -> Any:
    return str(to_npu(location)) if isinstance(location, str | torch.device) else location


def _for_either_tag(map_location: Any) -> Any:
    """A file is tagged "cuda:0" or "npu:0" by where it was written, and the user's mapping must meet both."""
    if isinstance(map_location, dict):
        both = {_respelled(tag): place for tag, place in map_location.items() if isinstance(tag, str)}
        return {**both, **map_location}
    if callable(map_location):
        return _told_cuda(map_location)
    return map_location


def _respelled(tag: str) -> str:
    return tag.replace("npu", "cuda", 1) if tag.partition(":")[0] == "npu" else npu_name(tag)


def _told_cuda(map_location: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    def restore(storage: Any, tag: str) -> Any:
        return map_location(storage, Alias(_respelled(tag), tag) if tag.startswith("npu") else tag)

    return restore
