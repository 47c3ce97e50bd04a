"""A norm and two linear layers, with an activation between those."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels import activation as fused
from npu_compat.kernels.precision import cast, without_autocast

from . import main_grad, parallel_linear
from .base import factory_options, is_meta
from .linear import LinearBase

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "qgelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": functional.relu,
    "srelu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
}
_GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
_FUSED: dict[str, fused.Activation] = {"geglu": "gelu_tanh", "swiglu": "silu"}


def _activated(x: Tensor, name: str) -> Tensor:
    if name in _PLAIN:
        return _PLAIN[name](x)
    result = fused.gated(x, None, _FUSED[name]) if name in _FUSED else None
    if result is not None:
        return result
    gate, up = x.chunk(2, -1)
    return _PLAIN[_GATED[name]](gate) * up


class LayerNormMLP(LinearBase):
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Any = "cuda",
        **cuda_options: Any,
    ) -> None:
        """`seq_length` and `micro_batch_size` only warm up Transformer Engine's compiled functions."""
        super().__init__()
        if activation not in _PLAIN and activation not in _GATED:
            raise ValueError(f"activation must be one of {[*_PLAIN, *_GATED]}, not {activation!r}")
        self._refuse_cuda_options(cuda_options)
        self._set_up(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self._set_options(bias, return_bias, fuse_wgrad_accumulation)
        self.activation, self.set_parallel_mode = activation, set_parallel_mode
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output and return_layernorm_output_gathered
        self.size_per_partition = inner = self._share(ffn_hidden_size, "ffn_hidden_size")
        like, outputs = factory_options(device, params_dtype), inner * (2 if activation in _GATED else 1)
        self._add_norm(hidden_size, normalization, eps, zero_centered_gamma, like)
        self._add_weight("fc1_weight", (outputs, hidden_size), "column", init_method, like)
        self._add_bias("fc1_bias", outputs, "column", like)
        self._add_weight("fc2_weight", (hidden_size, inner), "row", output_layer_init_method, like)
        self._add_bias("fc2_bias", hidden_size, "row", like)
        self.weight_names = ["fc1_weight", "fc2_weight"]
        self.reset_parameters(defer_init=is_meta(device))

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        normalised = self._normalised(self._in_compute_dtype(inp))
        dtype, (column, row) = normalised.dtype, ("column", "row") if self.set_parallel_mode else (None, None)
        weights = [getattr(self, name) for name in self.weight_names]
        first, second = main_grad.for_product(weights, dtype, self.fuse_wgrad_accumulation, is_first_microbatch)
        first_bias, bias = (
            cast(getattr(self, name), dtype) if self.use_bias else None for name in ("fc1_bias", "fc2_bias")
        )
        with without_autocast(inp):
            hidden = _activated(parallel_linear.linear(self, column, normalised, first, first_bias), self.activation)
        results: list[Any] = [parallel_linear.linear(self, row, hidden, second, bias if self.apply_bias else None)]
        if self.return_bias:
            results.append(bias)
        if self.return_layernorm_output:
            results.append(parallel_linear.returned_norm_output(self, column, normalised))
        return tuple(results) if len(results) > 1 else results[0]
