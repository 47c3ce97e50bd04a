"""Patches for torch's own attention functions."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = ()
