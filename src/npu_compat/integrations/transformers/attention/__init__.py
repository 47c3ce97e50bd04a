"""Attention in transformers, on the fused engine.

A mask function is kept as a `MaskRequest` inside a `LazyMask`, and `mask_rules` reads it as the range of keys that each
query sees. `packing` adds the samples' boundaries and hands the ranges to the engine as a `PreparedMask`.
"""

import re

FUSED = "npu_fused"
FLASH = "flash_attention_2"
# Other builds of flash-attn. A kernel from the hub may be followed by "@revision" or ":name".
_OTHER_FLASH_NAMES = re.compile(
    r"(paged\|)?(flash_attention_[34]|kernels-community/(vllm-|aiter-)?flash-attn\d?([@:].*)?)"
)


def is_another_flash(name: object) -> bool:
    return isinstance(name, str) and _OTHER_FLASH_NAMES.fullmatch(name) is not None
