"""Patches for error explanations and the run report."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = ()
