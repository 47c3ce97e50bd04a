"""apex's norms. `memory_efficient` only chooses what apex keeps for backward, and changes nothing here."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from npu_compat.kernels.precision import autocast_dtype, cast
from npu_compat.standins.absent import withhold_from
from npu_compat.standins.norms import as_shape, normalised

# These swap their own norms for apex's whenever it can be imported. That would change their results under autocast,
# and would gain nothing, since npu_compat fuses their own.
KEEP_THEIR_OWN = ("transformers", "timm")

withhold_from(KEEP_THEIR_OWN, __name__)


def _norm(
    x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, is_rms: bool, is_mixed: bool = False
) -> Tensor:
    """Under autocast apex narrows its arguments, while torch widens them. A mixed norm has its weight's dtype."""
    if not x.is_cpu and (dtype := autocast_dtype(x)):
        x, weight, bias = (None if each is None else cast(each, dtype) for each in (x, weight, bias))  # type: ignore[assignment]
    if is_mixed and x.dtype != weight.dtype:
        return cast(normalised(x.float(), shape, weight, bias, eps, is_rms), weight.dtype)
    return normalised(x, shape, weight, bias, eps, is_rms)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _norm(input, normalized_shape, weight, bias, eps, is_rms=False)


def fused_layer_norm(
    input: Tensor, normalized_shape: Sequence[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _norm(input, normalized_shape, None, None, eps, is_rms=False)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _norm(input, normalized_shape, weight, bias, eps, is_rms=False, is_mixed=True)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Sequence[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _norm(input, normalized_shape, weight, None, eps, is_rms=True)


def fused_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _norm(input, normalized_shape, None, None, eps, is_rms=True)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Sequence[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _norm(input, normalized_shape, weight, None, eps, is_rms=True, is_mixed=True)


class FusedLayerNormAffineFunction:
    """Callers use `apply`, as on an autograd function, and read the arguments of `forward` to learn what it takes."""

    @staticmethod
    def forward(
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return normalised(input, normalized_shape, weight, bias, eps, is_rms=False)

    apply = forward


class FusedRMSNormAffineFunction:
    @staticmethod
    def forward(
        input: Tensor, weight: Tensor, normalized_shape: Sequence[int], eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return normalised(input, normalized_shape, weight, None, eps, is_rms=True)

    apply = forward


class _Norm(nn.Module):
    _parameter_names: tuple[str, ...]
    _is_mixed = False

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__()
        if self._is_mixed and not elementwise_affine:
            raise RuntimeError(f"{type(self).__name__} does not support `elementwise_affine = False`")
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self.elementwise_affine, self.memory_efficient = elementwise_affine, memory_efficient
        for name in self._parameter_names:
            self.register_parameter(
                name, nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            nn.init.constant_(parameter, float(name == "weight"))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    _parameter_names = ("weight", "bias")

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and not input.is_cpu:
            return self._on_card(input)
        return nn.functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)  # type: ignore[arg-type]

    @torch.jit.unused
    def _on_card(self, x: Tensor) -> Tensor:
        return _norm(x, self.normalized_shape, self.weight, self.bias, self.eps, False, self._is_mixed)


class FusedRMSNorm(_Norm):
    _parameter_names = ("weight",)

    def forward(self, input: Tensor) -> Tensor:
        return _norm(input, self.normalized_shape, self.weight, None, self.eps, True, self._is_mixed)


class MixedFusedLayerNorm(FusedLayerNorm):
    _is_mixed = True


class MixedFusedRMSNorm(FusedRMSNorm):
    _is_mixed = True
