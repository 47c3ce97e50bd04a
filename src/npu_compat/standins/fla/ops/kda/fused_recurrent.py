"""Kimi Delta Attention, under the name of fla's kernel for decoding."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._delta_rule import run


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    options.update(A_log=A_log, dt_bias=dt_bias, cu_seqlens=cu_seqlens)
    return run(q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, **options)
