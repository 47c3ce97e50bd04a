"""The patches that put PyAV behind torchcodec, decord and torchvision's readers."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.core.extras import INSTALL_VIDEO
from npu_compat.core.table import Skip
from npu_compat.standins.substitute import Library, is_installed, substitute

# The newest releases all of whose public features the stand-ins have. Callers choose their route by the version.
TORCHCODEC_VERSION = "0.8.1"
DECORD_VERSION = "0.6.0"

_TORCHVISION_READERS = ("VideoReader", "read_video", "read_video_timestamps")


def _torchcodec_fault(module: ModuleType) -> str | None:
    if getattr(module, "ffmpeg_major_version", "not reported") is None:
        return "it found no FFmpeg libraries"
    return None


def provide_torchcodec(edits: Edits) -> None:
    substitute(edits, Library("torchcodec", TORCHCODEC_VERSION, "av", INSTALL_VIDEO, _torchcodec_fault, "decoders"))
    _correct_earlier_answers(edits, "torchcodec")


def provide_decord(edits: Edits) -> None:
    substitute(edits, Library("decord", DECORD_VERSION, "av", INSTALL_VIDEO))
    _correct_earlier_answers(edits, "decord")


def add_torchvision_readers(edits: Edits) -> None:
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


def let_transformers_use_torchvision(edits: Edits) -> None:
    video_utils = sys.modules["transformers.video_utils"]
    if not hasattr(video_utils, "is_torchvision_video_decoding_available"):
        raise Skip("this transformers does not judge torchvision's readers by its version")

    def has_reader() -> bool:
        return hasattr(getattr(video_utils, "torchvision_io", None), "read_video")

    edits.wrap(video_utils, "is_torchvision_video_decoding_available", lambda asked: lambda: asked() or has_reader())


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


def _correct_earlier_answers(edits: Edits, package: str) -> None:
    """transformers and datasets remember whether the package exists, and may have asked before the layer was on."""
    remembered = (
        ("transformers.utils.import_utils", f"_{package}_available"),
        ("datasets.config", f"{package.upper()}_AVAILABLE"),
    )
    for module_name, flag in remembered:
        module = sys.modules.get(module_name)
        if module is not None and vars(module).get(flag) is False and importlib.util.find_spec(package):
            edits.set(module, flag, True)
    if (checks := sys.modules.get("transformers.utils.import_utils")) is not None:
        for name, check in list(vars(checks).items()):
            if name.startswith(f"is_{package}_") and hasattr(check, "cache_clear"):
                check.cache_clear()
                edits.on_undo(check.cache_clear)
