"""The environment variables that steer the layer."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

REPORT_FILE = "NPU_COMPAT_REPORT"
# `npu-compat run --compare` passes its file's path to the job's processes in this variable. Users do not set it.
COMPARE_FILE = "_NPU_COMPAT_COMPARE"

_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def flag(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip()
    if not value:
        return default
    if value.lower() not in _TRUTH:
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return _TRUTH[value.lower()]


def names(variable: str, environment: Mapping[str, str] = os.environ) -> list[str]:
    """The entries of a comma-separated variable."""
    return [entry for part in environment.get(variable, "").split(",") if (entry := part.strip())]


def enabled() -> bool:
    return flag("NPU_COMPAT", True)


def card_required() -> bool:
    return flag("NPU_COMPAT_REQUIRE", False)


def disabled_patches(environment: Mapping[str, str] = os.environ) -> set[str]:
    """An underscore stands for a hyphen, so that the name of the package `flash_attn` names its patch too."""
    return {name.replace("_", "-") for name in names("NPU_COMPAT_DISABLE", environment)}


def is_our_own_command() -> bool:
    """Whether this process is ``npu-compat``, ``python -m npu_compat`` or ``python -m npu_compat.selftest``."""
    arguments = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":  # Python is still looking for the module, whose name precedes the arguments.
        return sys.orig_argv[-len(arguments)].removeprefix("-m") in ("npu_compat", "npu_compat.selftest")
    return os.path.basename(arguments[0]) == "npu-compat"
