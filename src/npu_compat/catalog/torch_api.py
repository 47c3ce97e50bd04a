"""Patches for torch itself."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = ()
