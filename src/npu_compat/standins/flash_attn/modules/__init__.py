"""flash-attn's model parts. Only the functions that `mha` imports are here."""
