"""Attention in transformers, on the fused engine.

A mask function is kept as a `MaskRequest` inside a `LazyMask`, and `mask_rules` reads it as the range of keys that each
query sees. `packing` adds the samples' boundaries and hands the ranges to the engine as a `PreparedMask`.
"""

FUSED = "npu_fused"
FLASH = "flash_attention_2"
