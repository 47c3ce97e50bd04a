"""Megatron Core, which runs on the stand-ins for transformer_engine and apex."""
