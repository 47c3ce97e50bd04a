"""Helpers of flash-attn."""
