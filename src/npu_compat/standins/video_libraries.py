"""The patches that put PyAV behind torchcodec, decord and torchvision's readers."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType

from npu_compat.core.edits import Edits
from npu_compat.standins.substitute import Library, substitute

# The newest releases all of whose public features the stand-ins have. Callers choose their route by the version.
TORCHCODEC_VERSION = "0.8.1"
DECORD_VERSION = "0.6.0"

_REMEDY = "pip install 'npu-compat[video]'"


def _torchcodec_fault(module: ModuleType) -> str | None:
    if getattr(module, "ffmpeg_major_version", "not reported") is None:
        return "it found no FFmpeg libraries"
    return None


def provide_torchcodec(edits: Edits) -> None:
    substitute(edits, Library("torchcodec", TORCHCODEC_VERSION, "av", _REMEDY, _torchcodec_fault, "decoders"))
    _correct_earlier_answers(edits, "torchcodec")


def provide_decord(edits: Edits) -> None:
    substitute(edits, Library("decord", DECORD_VERSION, "av", _REMEDY))
    _correct_earlier_answers(edits, "decord")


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
