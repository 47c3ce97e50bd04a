"""The names that flash-attn imports into this module, from where projects such as nanotron take them."""

# ruff: noqa: F401  The imports are the names on offer. The real module has no `__all__` either.
from ..flash_attn_interface import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from ..layers.rotary import RotaryEmbedding
