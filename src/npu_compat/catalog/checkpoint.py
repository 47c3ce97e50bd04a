"""Patches for checkpoint loading."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = ()
