"""CUDA devices in the rest of torch's functions and classes."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils._device
import torch.utils.checkpoint

from npu_compat.core import callers
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.patches.devices.translation import translate_parameters, translating_all


def apply(edits: Edits) -> None:
    # Functions that only hand their device on to a factory or to `.to` need no entry.
    for owner, name, parameter in (
        (torch.utils._device.DeviceContext, "__init__", "device"),  # `with device:` and set_default_device
        (torch.random, "fork_rng", "device_type"),
        (torch.utils.checkpoint, "set_device_states", "device_type"),
        (torch.utils.data.DataLoader, "__init__", "pin_memory_device"),
        (torch.autograd.graph.save_on_cpu, "__init__", "device_type"),
        (torch.nested, "nested_tensor", "device"),
        (torch.nested, "as_nested_tensor", "device"),
        (torch.jit, "load", "map_location"),
    ):
        translate_parameters(edits, owner, name, parameter)
    if predates("torch", (2, 7)):  # Compat: torch < 2.7. Its DataLoader pins nothing unless CUDA is available.
        callers.tell_cuda(edits, "torch.utils.data.dataloader")
    edits.set(torch.UntypedStorage, "__new__", staticmethod(translating_all(torch.UntypedStorage.__new__)))
    for name in ("Generator", "Stream", "Event"):
        edits.set(torch, name, _translating_class(getattr(torch, name)))


def _translating_class(real: Any) -> type:
    """The C constructor cannot be patched, so a subclass stands in. It makes and recognises real instances."""

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) if cls is proxy else bool(super().__instancecheck__(instance))

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, real) if cls is proxy else bool(super().__subclasscheck__(subclass))

    construct = translating_all(real.__new__)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return construct(real if cls is proxy else cls, *args, **kwargs)

    proxy = Meta(real.__name__, (real,), {"__new__": new, "__module__": "torch", "__doc__": real.__doc__})
    return proxy  # type: ignore[no-any-return]
