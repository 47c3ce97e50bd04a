"""Dropout, residual and normalisation: the steps that all of flash-attn's norm functions share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.kernels.precision import upcast
from npu_compat.standins import norms


class Sum(NamedTuple):
    unrounded: Tensor  # The sum that is normalised.
    stream: Tensor  # That sum in the residual's dtype, for the next block.
    kept: list[Tensor | None]  # The dropout mask of each branch.


def summed(
    branches: Sequence[Tensor],
    residual: Tensor | None,
    dropout_p: float,
    residual_in_fp32: bool,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
) -> Sum:
    x = branches[0]
    for name, other in (("x1", branches[-1]), ("residual", residual)):
        if other is not None and other.shape != x.shape:
            raise ValueError(f"{name} is {list(other.shape)}, but the input is {list(x.shape)}")
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {dropout_p}")
    terms, kept = [], []
    for term in branches:
        if rowscale is not None:
            term = upcast(term) * rowscale.reshape(*x.shape[:-1], 1)
        keep = torch.rand(x.shape, dtype=torch.float32, device=x.device) >= dropout_p if dropout_p else None
        if keep is not None:
            term = upcast(term).masked_fill(~keep, 0) / (1 - dropout_p)
        terms.append(term if layerscale is None else upcast(term) * layerscale)
        kept.append(keep)
    total = terms[0]
    for term in (*terms[1:], *([] if residual is None else [residual])):
        total = upcast(total) + term
    dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
    return Sum(total, total.to(dtype), kept)


def normalised(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, is_rms: bool, dtype: torch.dtype) -> Tensor:
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != x.shape[-1:]:
            raise ValueError(f"{name} is {list(parameter.shape)}, but the input has {x.shape[-1]} channels")
    # The result is rounded only once, at the end, as in flash-attn's kernel.
    if is_rms and bias is not None:
        return (norms.normalised(upcast(x), weight.shape, weight, None, eps, is_rms) + bias).to(dtype)
    rows = x if dtype == x.dtype else upcast(x)
    return norms.normalised(rows, weight.shape, weight, bias, eps, is_rms).to(dtype)


class Norm(torch.nn.Module):
    """The parameters of a norm."""

    bias: Tensor | None

    def __init__(
        self, hidden_size: int, eps: float, has_bias: bool, device: torch.device | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", torch.nn.Parameter(torch.zeros_like(self.weight)) if has_bias else None)

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)


def dropout_add_norm_function(name: str, module: str, is_rms: bool) -> Callable[..., Any]:
    """Makes the layer norm or the RMS norm of flash-attn's CUDA extension, which share one signature."""

    def dropout_add_norm(
        x0: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dropout_p: float,
        epsilon: float,
        rowscale: Tensor | None = None,
        layerscale: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
    ) -> Any:
        """Gives the norm; then the sum if `prenorm`, and a uint8 mask if `return_dropout_mask`."""
        total = summed([x0], residual, dropout_p, residual_in_fp32, rowscale, layerscale)
        results = [normalised(total.unrounded, weight, bias, epsilon, is_rms, x0.dtype), *[total.stream] * prenorm]
        if return_dropout_mask:
            kept = total.kept[0]
            results.append(torch.ones_like(x0, dtype=torch.uint8) if kept is None else kept.to(torch.uint8))
        return results[0] if len(results) == 1 else tuple(results)

    dropout_add_norm.__name__ = dropout_add_norm.__qualname__ = name
    dropout_add_norm.__module__ = module
    return dropout_add_norm


class DropoutAddNorm(Norm):
    _has_bias: bool
    _function: Callable[..., Any]

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, self._has_bias, device, dtype)
        self.prenorm, self.p, self.residual_in_fp32 = prenorm, p, residual_in_fp32

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        options = {"prenorm": self.prenorm, "residual_in_fp32": self.residual_in_fp32}
        return self._function(x0, residual, self.weight, self.bias, self.p * self.training, self.eps, **options)
