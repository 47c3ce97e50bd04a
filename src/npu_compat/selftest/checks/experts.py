"""What mixture-of-experts layers take from the manuals of the grouped matmul, permute and unpermute operators."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.kernels.expert_routing import Routing
from npu_compat.selftest.checks.common import Setting, Yields, compare, half_dtype, random, require_operator

_TOKENS, _EXPERTS, _WIDTH = 50, 6, 64


def _layer(label: str, highest_index: int, dtype: torch.dtype, is_listed: bool = False) -> Yields:
    require_operator("npu_moe_token_permute_grad")
    indices = torch.randint(1, highest_index + 1, (_TOKENS, 2))  # Expert 0 gets no token.

    def on_card(x: Tensor, weight: Tensor, probs: Tensor) -> Tensor:
        routing = Routing(x, indices.to(x.device), _EXPERTS, has_unused_rows=highest_index == _EXPERTS)
        weights = [each.clone() for each in weight] if is_listed else weight.transpose(1, 2)
        return routing.combine(routing.linear(routing.rows, weights), probs)

    def on_cpu(x: Tensor, weight: Tensor, probs: Tensor) -> Tensor:
        with_zeros = torch.cat([weight, torch.zeros_like(weight[:1])])
        return torch.einsum("ti,tkoi,tk->to", x, with_zeros[indices], probs)

    inputs = {"tokens": random(_TOKENS, _WIDTH, dtype=dtype), "weights": random(_EXPERTS, 32, _WIDTH, dtype=dtype)}
    return compare(label, on_card, on_cpu, {**inputs, "probs": random(_TOKENS, 2, dtype=dtype)})


def stacked_weights(setting: Setting) -> Yields:
    """An expert without tokens gets a gradient of zeros."""
    for dtype in (half_dtype(), torch.float32):
        yield from _layer(str(dtype).removeprefix("torch."), _EXPERTS - 1, dtype)


def listed_weights(setting: Setting) -> Yields:
    """The operator reads a list of separate, transposed weights."""
    return _layer("", _EXPERTS - 1, half_dtype(), is_listed=True)


def unused_rows(setting: Setting) -> Yields:
    """The groups may end before the rows do, as expert parallelism needs."""
    return _layer("", _EXPERTS, half_dtype())
