"""Hands the layer on to child processes, through the environment that they inherit."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from npu_compat.core import hardware
from npu_compat.core.edits import Edits

_HERE = os.path.dirname(os.path.abspath(__file__))
_FOLDERS = {"PYTHONPATH": "hook", "PATH": "bin"}
# Tells bin/nvidia-smi which Python to run. Not for users to set.
PYTHON_VARIABLE = "_NPU_COMPAT_PYTHON"


def _entries_of_others(environment: Mapping[str, str], variable: str) -> list[str]:
    """A search path less our folder, and less that of any other copy of npu_compat."""
    ours = os.path.join("npu_compat", "processes", _FOLDERS[variable])
    value = environment.get(variable, os.defpath if variable == "PATH" else "")
    return [entry for entry in value.split(os.pathsep) if not entry.endswith(ours)] if value else []


def _with_our_folder_first(environment: Mapping[str, str], variable: str) -> str:
    return os.pathsep.join([os.path.join(_HERE, _FOLDERS[variable]), *_entries_of_others(environment, variable)])


def hook_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to change in `environment` so that each Python started in it gets the layer."""
    return {"PYTHONPATH": _with_our_folder_first(environment, "PYTHONPATH")}


def nvidia_smi_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to change in `environment` so that ``nvidia-smi`` is the stand-in."""
    return {"PATH": _with_our_folder_first(environment, "PATH"), PYTHON_VARIABLE: sys.executable}


def environment_with_layer(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment in which a command and all its children get the layer, and nvidia-smi if there are NPUs."""
    disabled = {name.strip() for name in environment.get("NPU_COMPAT_DISABLE", "").split(",")}
    has_cards = environment.get(hardware.EMULATED_VARIABLE) or hardware.has_card()
    stand_in = nvidia_smi_variables(environment) if has_cards and "nvidia_smi" not in disabled else {}
    return {**environment, **hook_variables(environment), **stand_in}


def _prepend_until_undone(edits: Edits, variable: str) -> None:
    was_set = variable in os.environ
    os.environ[variable] = _with_our_folder_first(os.environ, variable)

    # Not a plain restore: the old value may hold our folder too, and the script may have added entries since.
    def withdraw() -> None:
        others = os.pathsep.join(_entries_of_others(os.environ, variable))
        if others and (was_set or others != os.defpath):
            os.environ[variable] = others
        else:
            os.environ.pop(variable, None)

    edits.on_undo(withdraw)


def reach_children(edits: Edits) -> None:
    _prepend_until_undone(edits, "PYTHONPATH")


def provide_nvidia_smi(edits: Edits) -> None:
    _prepend_until_undone(edits, "PATH")
    os.environ[PYTHON_VARIABLE] = sys.executable
    edits.on_undo(lambda: os.environ.pop(PYTHON_VARIABLE, None))
