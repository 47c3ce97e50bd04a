"""Patches for video libraries."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = ()
