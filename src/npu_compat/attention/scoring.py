"""How a query and a key become a weight."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# The output, and its rows' log-sum-exp if that was asked for: [B, N, S], or [N, T] when packed.
Result = tuple[Tensor, Tensor | None]


class Scoring(NamedTuple):
    scale: float
    dropout: float = 0.0
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None  # [N], or [samples, N]
    sinks: Tensor | None = None  # [N]


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
