"""Fused operators of flash-attn."""
