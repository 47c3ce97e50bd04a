"""Translates ``device="cuda"`` for safetensors, which parses the device in Rust, out of reach of the torch patches."""

import sys
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.patches.devices.names import npu_name


def apply(edits: Edits) -> None:
    package = sys.modules["safetensors"]
    real = package.safe_open

    class Opener(type):
        def __call__(cls, filename: Any, framework: Any, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
            if framework not in ("pt", "torch", "pytorch") or device is None:
                return real(filename, framework, device, *args, **kwargs)
            device = device if isinstance(device, int) else npu_name(str(device))
            return real(filename, framework, device, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    # safe_open is a Rust class that cannot be subclassed, so a metaclass keeps isinstance() working.
    # load_file and load_model call safe_open, so they need no patch of their own.
    edits.set(package, "safe_open", Opener("safe_open", (), {"__module__": "safetensors", "__doc__": real.__doc__}))
    edits.on_undo(lambda: _restore_in_submodules(real))


def _restore_in_submodules(safe_open: Any) -> None:
    """A submodule that was imported under the layer, such as safetensors.torch, took our safe_open by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("safetensors.") and "safe_open" in vars(module):
            vars(module)["safe_open"] = safe_open
