"""Patches for models with linear attention, state-space or short-convolution layers."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "transformers-recurrent-layers",
        "transformers.modeling_utils",
        "integrations.transformers.recurrent.models:serve",
        "Linear attention, Mamba and short-convolution layers run in chunks, and keep packed samples apart.",
    ),
)
