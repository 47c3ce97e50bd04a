"""Patches for mixture-of-experts layers."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = ()
