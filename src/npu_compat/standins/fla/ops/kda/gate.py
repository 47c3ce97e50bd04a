"""The gate of Kimi Delta Attention."""

from __future__ import annotations

import torch
from torch import Tensor

from .._delta_rule import log_decay_of


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | int | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
    *,
    g_bias: Tensor | None = None,
) -> Tensor:
    """The logarithm of the decay. Kimi Linear's first release calls fla 0.4.0's form: (g, A_log, width, g_bias=...)."""
    if isinstance(dt_bias, int):
        g, dt_bias = g.unflatten(-1, (-1, dt_bias)), g_bias
    return log_decay_of(g, A_log, dt_bias, lower_bound).to(output_dtype)
