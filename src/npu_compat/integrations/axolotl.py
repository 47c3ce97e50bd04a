"""Keeps axolotl from switching on its Triton kernels for LoRA, which it does by itself on any CUDA machine."""
# https://github.com/axolotl-ai-cloud/axolotl/blob/067b021/src/axolotl/utils/schemas/config.py#L1901

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core import routes
from npu_compat.core.edits import Edits

_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")


def leave_lora_kernels_off(edits: Edits) -> None:
    edits.wrap_with(sys.modules["axolotl.utils.config"], "validate_config", _without_lora_kernels)


def _without_lora_kernels(original: Callable[..., Any], cfg: Any, *args: Any, **kwargs: Any) -> Any:
    if cfg.get("adapter") in ("lora", "qlora") and all(cfg.get(name) is None for name in _KERNELS):
        cfg["lora_mlp_kernel"] = False  # axolotl switches on none of them if the config names one.
        why = "axolotl's LoRA kernels are written for NVIDIA cards, so they stay off and PEFT's own layers run."
        routes.fallback("changed", "axolotl's LoRA kernels", why)
    return original(cfg, *args, **kwargs)
