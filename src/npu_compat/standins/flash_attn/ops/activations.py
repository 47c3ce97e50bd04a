"""Activations."""

from npu_compat.kernels.activation import swiglu as swiglu
