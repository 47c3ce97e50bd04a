"""``device="cuda"`` in safetensors, which reads the name in Rust and has a path for CUDA alone."""

from __future__ import annotations

import sys
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.patches.names import npu_name


def apply(edits: Edits) -> None:
    package = sys.modules["safetensors"]
    real = package.safe_open

    class Face(type):
        def __call__(cls, filename: Any, framework: Any, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
            if framework in ("pt", "torch", "pytorch") and not isinstance(device, int | None):
                device = npu_name(str(device))
            return real(filename, framework, device, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    # The real class cannot be subclassed. load_file and load_model open their files through this name.
    edits.set(package, "safe_open", Face("safe_open", (), {"__module__": "safetensors", "__doc__": real.__doc__}))
