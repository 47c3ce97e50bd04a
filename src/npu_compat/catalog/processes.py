"""Patches for child processes, the environment, launchers and frameworks."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "children",
        None,
        "processes.startup:reach_children",
        "Each Python that this process starts gets the layer when it first imports torch.",
    ),
)
