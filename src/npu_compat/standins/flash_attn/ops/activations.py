"""Activations."""

from npu_compat.kernels.activation import swiglu as swiglu
from npu_compat.standins.absent import absent_names

__getattr__ = absent_names(__name__)
