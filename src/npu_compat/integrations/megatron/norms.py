"""Keeps Megatron's local layers working with an RMS norm, now that apex can be imported.

With apex, Megatron gives every local layer its FusedLayerNorm, which asserts that the norm is a LayerNorm. Without
apex it uses WrappedTorchNorm, which takes both kinds.
https://github.com/NVIDIA/Megatron-LM/blob/core_v0.16.1/megatron/core/fusions/fused_layer_norm.py#L67
"""

from __future__ import annotations

import sys
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.standins.finder import is_served


def apply(edits: Edits) -> None:
    if not is_served("apex"):
        raise Skip("apex is not npu_compat's stand-in")
    module = sys.modules["megatron.core.fusions.fused_layer_norm"]
    original: Any = module.FusedLayerNorm

    # A subclass is used because Python cannot take a `__new__` away from a class again.
    class FusedLayerNorm(original):
        __module__, __qualname__ = original.__module__, original.__qualname__

        def __new__(cls, config: Any = None, *args: Any, **kwargs: Any) -> Any:
            if getattr(config, "normalization", "LayerNorm") == "LayerNorm":
                return super().__new__(cls)
            from megatron.core.transformer.torch_norm import WrappedTorchNorm

            return WrappedTorchNorm(config, *args, **kwargs)

    edits.set(module, "FusedLayerNorm", FusedLayerNorm)
