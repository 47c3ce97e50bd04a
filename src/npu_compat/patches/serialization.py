"""``torch.load``: CUDA in `map_location`, and checkpoints that a GPU wrote."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.patches.names import Alias, npu_name
from npu_compat.patches.translation import to_npu, translating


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


def _leaving_old_files_to_torch(original: Callable[..., Any]) -> Callable[..., Any]:
    """Some releases of torch_npu load the older format onto the CPU, wherever it was saved or asked for."""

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
