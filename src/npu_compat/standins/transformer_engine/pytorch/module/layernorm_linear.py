"""A norm and a linear layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import parallel_linear
from .base import factory_options, is_meta
from .linear import LinearBase


class LayerNormLinear(LinearBase):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        zero_centered_gamma: bool = False,
        device: Any = "cuda",
        **cuda_options: Any,
    ) -> None:
        super().__init__()
        self._refuse_cuda_options(cuda_options)
        self._set_up(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output and return_layernorm_output_gathered
        self._set_sizes(in_features, out_features, parallel_mode)
        self._set_options(bias, return_bias, fuse_wgrad_accumulation)
        like = factory_options(device, params_dtype)
        self._add_norm(self.in_features, normalization, eps, zero_centered_gamma, like)
        self._add_parts(out_features, parameters_split, init_method, like)
        self.reset_parameters(defer_init=is_meta(device))

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        normalised = self._normalised(self._in_compute_dtype(inp))
        results = self._project(normalised, is_first_microbatch)
        if self.return_layernorm_output:
            return *results, parallel_linear.returned_norm_output(self, self.parallel_mode, normalised)
        return results if self.return_bias else results[0]
