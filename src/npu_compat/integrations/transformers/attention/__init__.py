"""Attention in transformers, on the fused engine.

A mask, however it is given, becomes the range of keys that each query sees (`mask_rules`, `key_ranges`). `layout`
looks for one call of the engine that gives exactly those ranges, and `plan` runs it, or a dense mask if there is none.
"""

FUSED = "npu_fused"
FLASH = "flash_attention_2"
