"""Patches for child processes, the environment, launchers and frameworks."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = ()
