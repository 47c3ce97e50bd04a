"""Mamba-2's scan, and its whole layer as one function. `chunk_size` only tunes CUDA's kernels, and is ignored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels.recurrent import convolution, state_space
from npu_compat.kernels.recurrent.norms import gated_norm


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """The output, then the final state of each row, then that of each sample, as far as they are asked for.

    As in mamba-ssm, `seq_idx` parts the samples, and `cu_seqlens` counts only with `return_varlen_states`.
    """
    dt = state_space.time_steps(dt, dt_bias, dt_softplus, dt_limit)
    if not return_varlen_states:
        out, final = state_space.chunk_scan(x, dt, A, B, C, D=D, gate=z, initial=initial_states, samples=seq_idx)
        return (out, final) if return_final_states else out
    if cu_seqlens is None:
        raise ValueError("return_varlen_states needs cu_seqlens")
    if initial_states is not None:  # It belongs to the first sample.
        initial_states = functional.pad(initial_states, (0, 0, 0, 0, 0, 0, 0, len(cu_seqlens) - 2))
    out, finals = state_space.chunk_scan(x, dt, A, B, C, D=D, gate=z, initial=initial_states, bounds=cu_seqlens)
    of_samples = finals.to(state_dtype or C.dtype)
    return (out, finals[-1:], of_samples) if return_final_states else (out, of_samples)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Everything after the input projection. Any columns before the gate are a gated MLP, which bypasses the scan."""
    width = D.shape[1] if D.dim() == 2 else headdim
    if width is None:
        raise ValueError("headdim is needed when D has one value for each head")
    heads, convolved = len(D), len(conv1d_weight)
    channels = heads * width
    bypassing = zxbcdt.shape[-1] - channels - convolved - heads
    mlp, gate, mixed, dt = zxbcdt.split([bypassing, channels, convolved, heads], -1)
    mixed, _ = convolution.convolve(
        mixed, conv1d_weight, conv1d_bias, activation=convolution.activation_named(activation), samples=seq_idx
    )
    x = mixed[..., :channels].unflatten(2, (heads, width))
    B, C = mixed[..., channels:].unflatten(2, (2, ngroups, -1)).unbind(2)
    dt = state_space.time_steps(dt, dt_bias, True, dt_limit)
    scan_gate = gate.unflatten(2, (heads, width)) if rmsnorm_weight is None else None
    out, final = state_space.chunk_scan(x, dt, A, B, C, D=D, gate=scan_gate, initial=initial_states, samples=seq_idx)
    out = out.flatten(2)
    if rmsnorm_weight is not None:
        out = gated_norm(
            out,
            gate,
            rmsnorm_weight,
            eps=rmsnorm_eps,
            group_size=channels // ngroups,
            norm_before_gate=norm_before_gate,
        )
    if bypassing:
        mlp_gate, mlp_up = mlp.chunk(2, -1)
        out = torch.cat([functional.silu(mlp_gate) * mlp_up, out], -1)
    if outproj_weight is not None:
        out = functional.linear(out, outproj_weight, outproj_bias)
    return (out, final) if return_final_states else out
