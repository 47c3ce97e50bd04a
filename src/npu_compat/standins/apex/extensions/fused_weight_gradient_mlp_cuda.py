"""Adds a linear layer's weight gradient to Megatron's `main_grad`."""

import torch
from torch import Tensor

from npu_compat.kernels.precision import without_autocast


def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """The product is rounded to the factors' dtype once, as in Megatron's own route, and then added."""
    with torch.no_grad(), without_autocast(input):
        d_weight.add_(d_output.flatten(0, -2).t() @ input.flatten(0, -2))


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
