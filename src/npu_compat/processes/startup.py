"""Hands the layer on to child processes, through the environment that they inherit."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from npu_compat.core import hardware, settings
from npu_compat.core.edits import Edits

_HERE = os.path.dirname(os.path.abspath(__file__))
_FOLDERS = {"PYTHONPATH": "hook", "PATH": "bin"}
# Two private variables: the first switches hook/npu_compat.pth on, the second names bin/nvidia-smi's Python.
CHILDREN_VARIABLE = "_NPU_COMPAT_CHILDREN"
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
    return {"PYTHONPATH": _with_our_folder_first(environment, "PYTHONPATH"), CHILDREN_VARIABLE: "1"}


def _nvidia_smi_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to change in `environment` so that ``nvidia-smi`` is the stand-in."""
    return {"PATH": _with_our_folder_first(environment, "PATH"), PYTHON_VARIABLE: sys.executable}


def environment_with_layer(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment in which a command and all its children get the layer, and nvidia-smi if there are NPUs."""
    has_cards = environment.get(hardware.EMULATED_VARIABLE) or hardware.has_card()
    is_wanted = has_cards and "nvidia-smi" not in settings.disabled_patches(environment)
    stand_in = _nvidia_smi_variables(environment) if is_wanted else {}
    return {**environment, **hook_variables(environment), **stand_in}


def _export_until_undone(edits: Edits, variables: Mapping[str, str]) -> None:
    was_set = set(os.environ)
    os.environ.update(variables)

    # The old values are not restored, since they may be a parent's copy of ours, or the script may have extended them.
    def withdraw() -> None:
        for variable in variables:
            others = os.pathsep.join(_entries_of_others(os.environ, variable)) if variable in _FOLDERS else ""
            if others and variable in os.environ and (variable in was_set or others != os.defpath):
                os.environ[variable] = others
            else:
                os.environ.pop(variable, None)

    edits.on_undo(withdraw)


def reach_children(edits: Edits) -> None:
    _export_until_undone(edits, hook_variables(os.environ))


def provide_nvidia_smi(edits: Edits) -> None:
    _export_until_undone(edits, _nvidia_smi_variables(os.environ))
