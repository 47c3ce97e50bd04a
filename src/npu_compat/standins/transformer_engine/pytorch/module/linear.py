"""The linear layer, and what the other layers with weights share with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels.precision import cast

from . import main_grad, parallel_linear
from .base import TransformerEngineBaseModule, factory_options, is_meta


class LinearBase(TransformerEngineBaseModule):
    def _set_sizes(self, in_features: int, out_features: int, parallel_mode: str | None) -> None:
        """Keeps this rank's sizes."""
        if parallel_mode not in parallel_linear.MODES:
            raise ValueError(f'parallel_mode must be "column", "row" or None, not {parallel_mode!r}')
        self.parallel_mode = parallel_mode
        self.in_features = self._share(in_features, "in_features") if parallel_mode == "row" else in_features
        self.out_features = self._share(out_features, "out_features") if parallel_mode == "column" else out_features

    def _set_options(self, bias: bool, return_bias: bool, fuse_wgrad_accumulation: bool) -> None:
        self.use_bias, self.return_bias, self.apply_bias = bias, return_bias, bias and not return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation

    def _add_parts(self, out_features: int, split: Any, init_method: Any, like: dict[str, Any]) -> None:
        """Adds `weight` and `bias`, or with `split` one pair for each of its names, such as `query_weight`."""
        if split is None:
            sizes = {"": out_features}
        else:
            given = split if isinstance(split, Mapping) else {name: out_features // len(split) for name in split}
            sizes = {f"{name.rstrip('_')}_": size for name, size in given.items()}
        if sum(sizes.values()) != out_features:
            raise ValueError(f"parameters_split must share out all {out_features} outputs, but is {split!r}")
        if self.parallel_mode == "column":
            sizes = {name: self._share(size, "a part of parameters_split") for name, size in sizes.items()}
        self.parameter_split_sizes = list(sizes.values())
        self.weight_names, self.bias_names = ([name + kind for name in sizes] for kind in ("weight", "bias"))
        for name, size in sizes.items():
            self._add_weight(f"{name}weight", (size, self.in_features), self.parallel_mode, init_method, like)
        for name, size in sizes.items():
            self._add_bias(f"{name}bias", size, self.parallel_mode, like)

    def _in_compute_dtype(self, x: Tensor) -> Tensor:
        return cast(x, self._compute_dtype(x, getattr(self, self.weight_names[0])))

    def _project(self, x: Tensor, is_first_microbatch: bool | None) -> tuple[Tensor, ...]:
        """The output, and with `return_bias` the bias that was not added to it."""
        weights = [getattr(self, name) for name in self.weight_names]
        weight = _joined(main_grad.for_product(weights, x.dtype, self.fuse_wgrad_accumulation, is_first_microbatch))
        bias = cast(_joined([getattr(self, name) for name in self.bias_names]), x.dtype) if self.use_bias else None
        out = parallel_linear.linear(self, self.parallel_mode, x, weight, bias if self.apply_bias else None)
        return (out, bias) if self.return_bias else (out,)  # type: ignore[return-value]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class Linear(LinearBase):
    def __init__(
        self,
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
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        device: Any = "cuda",
        **cuda_options: Any,
    ) -> None:
        super().__init__()
        self._refuse_cuda_options(cuda_options)
        self._set_up(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self.rng_tracker_name = rng_tracker_name
        self._set_sizes(in_features, out_features, parallel_mode)
        self._set_options(bias, return_bias, fuse_wgrad_accumulation)
        self._add_parts(out_features, parameters_split, init_method, factory_options(device, params_dtype))
        self.reset_parameters(defer_init=is_meta(device))

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """As in Transformer Engine, the two FP8 arguments have no effect while FP8 is off."""
        results = self._project(self._in_compute_dtype(inp), is_first_microbatch)
        return results if self.return_bias else results[0]
