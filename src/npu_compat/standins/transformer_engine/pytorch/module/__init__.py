"""Transformer Engine's layers."""

# ruff: noqa: F401  The imports are the names on offer. The real module has no `__all__` either.
from . import base
from .base import initialize_ub
from .grouped_linear import GroupedLinear
from .layernorm import LayerNorm, RMSNorm
from .layernorm_linear import LayerNormLinear
from .layernorm_mlp import LayerNormMLP
from .linear import Linear
