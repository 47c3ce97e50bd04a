"""Gives torchvision back the video readers that it removed after 0.25."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.core.extras import INSTALL_VIDEO
from npu_compat.core.import_watch import is_installed
from npu_compat.core.table import Skip

_TORCHVISION_READERS = ("VideoReader", "read_video", "read_video_timestamps")


def restore(edits: Edits) -> None:
    torchvision = sys.modules["torchvision"]
    io = importlib.import_module("torchvision.io")
    missing = [name for name in _TORCHVISION_READERS if not hasattr(io, name)]
    backend = [name for name in ("set_video_backend", "get_video_backend") if not hasattr(torchvision, name)]
    if not missing and not backend:
        raise Skip("this torchvision has its own video readers")
    if not is_installed("av"):
        raise Skip(f"PyAV is not installed: {INSTALL_VIDEO}")
    _add_lazily(edits, io, missing)
    _add_lazily(edits, torchvision, backend)
    if "read_video" in missing and not hasattr(io, "video"):
        video = importlib.util.module_from_spec(ModuleSpec("torchvision.io.video", None))
        _add_lazily(edits, video, missing)
        edits.set(io, "video", video)
        edits.set_item(sys.modules, video.__name__, video)


def _add_lazily(edits: Edits, module: ModuleType, names: list[str]) -> None:
    """Most users of torchvision read no video, and should not have to load FFmpeg."""
    earlier = vars(module).get("__getattr__")

    def look_up(name: str) -> Any:
        if name in names:
            return getattr(importlib.import_module("npu_compat.standins.torchvision_readers"), name)
        if earlier is not None:
            return earlier(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    if names:
        edits.set(module, "__getattr__", look_up)
