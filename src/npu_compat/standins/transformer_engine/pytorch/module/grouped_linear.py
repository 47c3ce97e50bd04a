"""One linear layer for each expert, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels.precision import cast
from npu_compat.standins.grouped import grouped_linear

from . import main_grad
from .base import factory_options, is_meta
from .linear import LinearBase


class GroupedLinear(LinearBase):
    """As in Transformer Engine, `parallel_mode` only shares out the weights. The caller does the communication."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Any = "cuda",
        **cuda_options: Any,
    ) -> None:
        super().__init__()
        self._refuse_cuda_options(cuda_options)
        self._set_up(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        if bias and self.tp_size > 1:
            raise ValueError("GroupedLinear takes no bias under tensor parallelism, since each rank would add it")
        self.num_gemms, self.rng_tracker_name = num_gemms, rng_tracker_name
        self._set_sizes(in_features, out_features, parallel_mode)
        self._set_options(bias, return_bias, fuse_wgrad_accumulation)
        self.weight_names, self.bias_names = ([f"{kind}{n}" for n in range(num_gemms)] for kind in ("weight", "bias"))
        like = factory_options(device, params_dtype)
        for weight_name, bias_name in zip(self.weight_names, self.bias_names, strict=True):
            self._add_weight(weight_name, (self.out_features, self.in_features), parallel_mode, init_method, like)
            self._add_bias(bias_name, self.out_features, parallel_mode, like)
        self.reset_parameters(defer_init=is_meta(device))

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Expert e takes the next m_splits[e] rows."""
        x, sizes = self._in_compute_dtype(inp), m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)
        own = [getattr(self, name) for name in self.weight_names]
        weights = main_grad.for_product(own, x.dtype, self.fuse_wgrad_accumulation, is_first_microbatch)
        out = grouped_linear(x.flatten(0, -2), sizes, weights, "m_splits")
        biases = (
            [cast(getattr(self, name), x.dtype) for name in self.bias_names]
            if self.use_bias or self.return_bias
            else []
        )
        if self.apply_bias:
            out = out + torch.cat([bias.expand(size, -1) for bias, size in zip(biases, sizes, strict=True)])
        out = out if x.dim() == 2 else out.unflatten(0, x.shape[:-1])
        return (out, biases) if self.return_bias else out
