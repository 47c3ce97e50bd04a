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
            if framework not in ("pt", "torch", "pytorch") or device is None:
                return real(filename, framework, device, *args, **kwargs)
            device = device if isinstance(device, int) else npu_name(str(device))
            file = real(filename, framework, device, *args, **kwargs)
            if str(device).startswith("npu") or isinstance(device, int):
                _announce_float64(file)
            return file

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    # The real class cannot be subclassed. load_file and load_model open their files through this name.
    edits.set(package, "safe_open", Face("safe_open", (), {"__module__": "safetensors", "__doc__": real.__doc__}))


def _announce_float64(file: Any) -> None:
    """The library makes its tensors from bytes on the card, past every call that the layer watches."""
    if any(file.get_slice(name).get_dtype() == "F64" for name in file.keys()):  # noqa: SIM118
        from npu_compat.patches import wide_dtypes

        wide_dtypes.expect_float64()
