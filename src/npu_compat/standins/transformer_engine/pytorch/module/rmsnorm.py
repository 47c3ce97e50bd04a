"""Where Transformer Engine defines its RMS norm."""

from .layernorm import RMSNorm

__all__ = ["RMSNorm"]
