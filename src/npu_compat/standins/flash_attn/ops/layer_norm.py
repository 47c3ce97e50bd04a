"""Layer norm, under the names of flash-attn's CUDA extension."""

from torch import Tensor

from .._norm import DropoutAddNorm, dropout_add_norm_function, normalised

dropout_add_layer_norm = dropout_add_norm_function("dropout_add_layer_norm", __name__, is_rms=False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return normalised(x, weight, bias, epsilon, False, x.dtype)


class DropoutAddLayerNorm(DropoutAddNorm):
    _has_bias = True
    _function = staticmethod(dropout_add_layer_norm)
