"""flash-attn's model parts. Only the functions that `mha` imports are here."""

from npu_compat.standins.absent import absent_names

__getattr__ = absent_names(__name__)
