"""Runs an ``nn.ModuleList`` of SwiGLU experts on the grouped operators. Each expert keeps its own parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as module_hooks

from npu_compat.attention.tracing import never_traced
from npu_compat.fusion import questions
from npu_compat.kernels import PLAIN_TYPES, activation, experts, is_fusable
from npu_compat.kernels.checked import Fusion, record_unfused
from npu_compat.kernels.precision import autocast_dtype
from npu_compat.torch_internals import modes
from npu_compat.torch_internals.module_hooks import is_hooked

# For a few tokens, the loop reads less than a stacked copy of this many bytes would.
_MOST_BYTES_STACKED_FOR_FEW_TOKENS = 2**28

_fusions: dict[type, Fusion] = {}


@never_traced
def mix(block: Any, x: Tensor, indices: Tensor, probs: Tensor) -> Tensor | None:
    """The weighted sum of `block.experts`, or None if the block must run its own loop."""
    if not isinstance(x, Tensor) or not is_fusable(x) or modes.is_transformed():
        return None
    name = type(block).__name__
    if not (weights := _weights(block, x)):
        why = (
            "its experts are not plain SwiGLU MLPs: they have adapters, hooks, biases, quantisation or another formula"
        )
        record_unfused(name, "experts", why)
        return None
    if type(block) not in _fusions:
        _fusions[type(block)] = Fusion(name, "experts", _fused, _plain, experts.first_tokens)
    return _fusions[type(block)].attempt(x, indices, probs, *weights)


def _weights(block: Any, x: Tensor) -> list[Tensor] | None:
    """Each expert's gate, up and down weights in turn, if calling the experts would do nothing but use them."""
    listed = block.experts
    if type(listed) is not nn.ModuleList or getattr(block, "num_experts", len(listed)) != len(listed):
        return None
    if module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks:
        return None
    weights: list[Any] = []
    for expert in listed:
        if expert is None or is_hooked(expert) or not (names := questions.swiglu_projections(expert, x)):
            return None
        for name in names:
            linear: Any = expert._modules[name]
            weights.append(linear.weight)
            if is_hooked(linear) or linear.bias is not None or type(weights[-1]) not in PLAIN_TYPES:
                return None
    return weights


def _fused(x: Tensor, indices: Tensor, probs: Tensor, *weights: Tensor) -> Tensor | None:
    count, dtype = len(weights) // 3, autocast_dtype(x) or x.dtype
    if not experts.takes(x, indices, probs, weights[:3], count) or dtype not in (weights[0].dtype, autocast_dtype(x)):
        return None
    if len({(weight.dtype, weight.get_device()) for weight in weights}) > 1:
        return None
    if any(len({weight.shape for weight in weights[first::3]}) > 1 for first in range(3)):
        return None
    x, most = x.to(dtype), experts.MAX_LISTED_WEIGHTS
    if indices.numel() >= count or not experts.needs_stacking(weights[::3], dtype):
        return _swiglu_experts(x, indices, probs, weights)
    if experts.needs_stacking(weights[: 3 * most : 3], dtype):
        is_small = len(weights) * weights[0].nbytes <= _MOST_BYTES_STACKED_FOR_FEW_TOKENS
        return _swiglu_experts(x, indices, probs, weights) if is_small else None
    # A decoding step with more experts than one list holds. Each list gets all the tokens, and weighs only its own.
    shares = []
    for first in range(0, count, most):
        own = indices.clamp(first, min(first + most, count) - 1)
        shares.append(_swiglu_experts(x, own - first, probs * (own == indices), weights[3 * first :][: 3 * most]))
    return torch.stack(shares).sum(0)


def _swiglu_experts(x: Tensor, indices: Tensor, probs: Tensor, weights: Sequence[Tensor]) -> Tensor:
    routing = experts.Routing(x, indices, len(weights) // 3)
    gate, up = (routing.linear(routing.rows, weights[first::3]) for first in (0, 1))
    return routing.combine(routing.linear(activation.swiglu(gate, up), weights[2::3]), probs)


def _plain(x: Tensor, indices: Tensor, probs: Tensor, *weights: Tensor) -> Tensor:
    """What `loops` has found the block's own loop to compute."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in sorted(set(indices.flatten().tolist())):
        gate, up, down = weights[3 * expert : 3 * expert + 3]
        token, place = torch.where(indices == expert)
        hidden = functional.silu(functional.linear(x[token], gate)) * functional.linear(x[token], up)
        total.index_add_(0, token, functional.linear(hidden, down).float() * probs[token, place, None])
    return total.to(autocast_dtype(x) or x.dtype)
