"""Patches for attention in transformers."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = ()
