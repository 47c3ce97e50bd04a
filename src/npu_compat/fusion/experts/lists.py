"""Runs an ``nn.ModuleList`` of SwiGLU experts on the grouped operators. Each expert keeps its own parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from npu_compat.core.origins import is_unpatched
from npu_compat.fusion import questions
from npu_compat.kernels import activation, expert_routing, experts, is_fusable, is_plain
from npu_compat.kernels.checked import Fusion, record_unfused
from npu_compat.kernels.precision import autocast_dtype
from npu_compat.torch_internals import backward, capture, compiler, modes, recomputation
from npu_compat.torch_internals.module_hooks import is_hooked

# For a few tokens, the loop reads less than a stacked copy of this many bytes would.
_MOST_BYTES_STACKED_FOR_FEW_TOKENS = 2**28

_fusions: dict[str, Fusion] = {}
_forbids_graph_breaks = compiler.constant(lambda: compiler.forbids_graph_breaks())


def add_mixture(
    name: str, total: Any, listed: Any, x: Any, indices: Any, probs: Any, counts: Any, widths: Any, skips_idle: bool
) -> bool:
    """Adds the experts' weighted sum to `total`. Returns False if the method must run its own loop.

    `counts` and `widths` are what that loop takes for the number of experts and for the width of a token.
    """
    if not _may_group(x):
        return False
    if torch.compiler.is_compiling():
        return _add_mixture_eagerly(name, total, listed, x, indices, probs, counts, widths, skips_idle)
    if type(listed) is not nn.ModuleList or not _all_equal(counts, len(listed)) or not _all_equal(widths, x.shape[-1]):
        record_unfused(name, "experts", "its loop does not visit each expert of one nn.ModuleList")
        return False
    if not all(map(is_plain, (total, indices, probs))):
        return False
    if not is_fusable(total) or (total.shape, total.device) != (x.shape, x.device):
        return False
    # The loop would go on to read what it has added.
    if any(total.untyped_storage().data_ptr() == each.untyped_storage().data_ptr() for each in (x, probs)):
        return False
    mixture = mix(name, listed, x, indices, probs, skips_idle)
    if mixture is not None:
        total.add_(mixture)
    return mixture is not None


def mix(name: str, listed: Any, x: Any, indices: Tensor, probs: Tensor, skips_idle: bool) -> Tensor | None:
    """The experts' weighted sum, or None if the block of this name must run its own loop.

    `skips_idle` says that the loop does not call an expert without tokens.
    """
    if not _may_group(x):
        return None
    if torch.compiler.is_compiling():
        return _mix_eagerly(name, listed, x, indices, probs, skips_idle)
    weights = _weights(listed)
    was_watched = type(listed) is nn.ModuleList and recomputation.is_or_was_watched(listed, not weights)
    if was_watched or not weights:
        why = "its experts are not plain SwiGLU: they have adapters, hooks, biases, quantisation or another formula"
        record_unfused(name, "experts", why)
        return None
    skips_idle = skips_idle and torch.is_grad_enabled() and any(map(_tells_none_from_zeros, weights))
    # The loop would not call an idle weight's hooks, and a captured graph cannot skip anything.
    if skips_idle and (any(map(backward.has_gradient_hooks, weights)) or capture.is_capturing()):
        record_unfused(name, "experts", "its weights have gradient hooks, or its training is being captured")
        return None
    if name not in _fusions:
        _fusions[name] = Fusion(name, "experts", _fused, _plain, expert_routing.first_tokens)
    return _fusions[name].attempt(x, indices, probs, skips_idle, *weights)


_add_mixture_eagerly, _mix_eagerly = compiler.disabled(add_mixture), compiler.disabled(mix)


def _may_group(x: Any) -> bool:
    if not isinstance(x, Tensor) or not is_fusable(x):
        return False
    return not (_forbids_graph_breaks() if torch.compiler.is_compiling() else modes.is_transformed())


def _all_equal(numbers: Sequence[Any], expected: int) -> bool:
    return all(type(number) is int and number == expected for number in numbers)


def _tells_none_from_zeros(weight: Tensor) -> bool:
    """ZeRO 1 and 2 and Megatron, which set these attributes, sum gradients in a buffer and need one from every rank."""
    return weight.requires_grad and not (hasattr(weight, "_hp_mapping") or hasattr(weight, "main_grad"))


def _weights(listed: Any) -> list[Tensor] | None:
    """Each expert's gate, up and down weights in turn, if calling the experts would do nothing but use them."""
    if type(listed) is not nn.ModuleList or modes.are_functions_intercepted():
        return None
    if not (is_unpatched(nn.Linear, "forward", "torch") and is_unpatched(functional, "linear", "torch")):
        return None
    weights: list[Any] = []
    for expert in listed:
        names = None if expert is None or is_hooked(expert) else questions.swiglu_projections(expert)
        if not names:
            return None
        for name in names:
            linear: Any = expert._modules[name]
            if type(linear) is not nn.Linear or is_hooked(linear) or linear.bias is not None:
                return None
            weights.append(linear.weight)
    return weights if all(map(is_plain, weights)) else None


def _fused(x: Tensor, indices: Tensor, probs: Tensor, skips_idle: bool, *weights: Tensor) -> Tensor | None:
    count, dtype = len(weights) // 3, autocast_dtype(x) or x.dtype
    if not expert_routing.takes(x, indices, probs, weights[:3], count) or len(weights[2]) != x.shape[1]:
        return None
    if dtype not in (weights[0].dtype, autocast_dtype(x)):
        return None
    if len({(weight.dtype, weight.get_device()) for weight in weights}) > 1:
        return None
    if any(len({weight.shape for weight in weights[first::3]}) > 1 for first in range(3)):
        return None
    x, most = x.to(dtype), experts.MAX_LISTED_WEIGHTS
    if torch.is_grad_enabled():
        probs = probs.clone()  # The loop keeps only copies for backward, so the caller may still write to its own.
    if indices.numel() >= count or not experts.needs_stacking(weights[::3], dtype):
        return _swiglu_experts(x, indices, probs, weights, skips_idle)
    if skips_idle or experts.needs_stacking(weights[: 3 * most : 3], dtype):
        is_small = len(weights) * weights[0].nbytes <= _MOST_BYTES_STACKED_FOR_FEW_TOKENS
        return _swiglu_experts(x, indices, probs, weights, skips_idle) if is_small else None
    # A decoding step with more experts than one list holds. Each list gets all the tokens, and weighs only its own.
    shares = []
    for first in range(0, count, most):
        own = indices.clamp(first, min(first + most, count) - 1)
        own_weights = weights[3 * first : 3 * (first + most)]
        shares.append(_swiglu_experts(x, own - first, probs * (own == indices), own_weights, False))
    return torch.stack(shares).sum(0)


def _swiglu_experts(x: Tensor, indices: Tensor, probs: Tensor, weights: Sequence[Tensor], skips_idle: bool) -> Tensor:
    routing = expert_routing.Routing(x, indices, len(weights) // 3, skips_idle=skips_idle)
    gate, up = (routing.linear(routing.rows, weights[first::3]) for first in (0, 1))
    return routing.combine(routing.linear(activation.swiglu(gate, up), weights[2::3]), probs)


def _plain(x: Tensor, indices: Tensor, probs: Tensor, _: bool, *weights: Tensor) -> Tensor:
    """What the standard loop computes."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in sorted(set(indices.flatten().tolist())):
        gate, up, down = weights[3 * expert : 3 * expert + 3]
        token, place = torch.where(indices == expert)
        hidden = functional.silu(functional.linear(x[token], gate)) * functional.linear(x[token], up)
        total.index_add_(0, token, functional.linear(hidden, down).float() * probs[token, place, None])
    return total.to(autocast_dtype(x) or x.dtype)
