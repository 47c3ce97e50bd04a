"""Patches that run a model's norms, rotary embedding, gated MLPs and loss on fused kernels."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = ()
