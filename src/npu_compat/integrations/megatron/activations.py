"""One operator for each of Megatron's activations, and one for its gradient.

Megatron writes both out as formulas and leaves their fusion to torch.compile, which runs eagerly without
triton-ascend. Its functions with a bias or with routing weights call the plain ones, and so gain too.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.core.import_watch import is_installed
from npu_compat.core.table import Skip
from npu_compat.kernels import activation, is_fusable
from npu_compat.kernels.checked import Fusion
from npu_compat.kernels.precision import cast
from npu_compat.standins.table import STAND_INS


def fuse_swiglu(edits: Edits) -> None:
    _fuse(edits, "fused_bias_swiglu", swiglu=activation.gated, swiglu_back=_swiglu_back)


def fuse_gelu(edits: Edits) -> None:
    _fuse(edits, "fused_bias_gelu", bias_gelu=_bias_gelu, bias_gelu_back=_bias_gelu_back)


def _fuse(edits: Edits, file: str, **fused: Callable[..., Tensor | None]) -> None:
    if any(map(is_installed, STAND_INS["transformer_engine"].yields_to)):
        raise Skip("Huawei's MindSpeed or MegatronAdaptor is installed, and fuses these itself")
    module = sys.modules[f"megatron.core.fusions.{file}"]
    for name, function in fused.items():
        original = getattr(module, name)
        formula = inspect.unwrap(original)  # Without this, torch.compile's wrapper would say that nothing is fused.
        edits.set(module, name, Fusion(f"{module.__name__}.{name}", "activation", function, formula))


def _swiglu_back(grad: Tensor, both: Tensor) -> Tensor | None:
    if not (is_fusable(grad) and is_fusable(both) and 1 <= both.dim() <= 8) or torch.is_grad_enabled():
        return None
    if (*grad.shape[:-1], 2 * grad.shape[-1]) != both.shape:
        return None
    dtype = torch.promote_types(grad.dtype, both.dtype)
    return torch.ops.npu.npu_swiglu_backward(cast(grad, dtype).contiguous(), cast(both, dtype).contiguous(), -1)


def _bias_gelu(bias: Tensor, y: Tensor) -> Tensor | None:
    return torch.nn.functional.gelu(bias + y, approximate="tanh") if is_fusable(y) else None


def _bias_gelu_back(grad: Tensor, bias: Tensor, y: Tensor) -> Tensor | None:
    if not is_fusable(y) or not grad.dtype == bias.dtype == y.dtype:
        return None
    return torch.ops.aten.gelu_backward(grad, bias + y, approximate="tanh")
