"""The functions that transformers asks of fla, causal_conv1d and mamba_ssm, as its models call them.

They differ from the stand-ins in three ways. They find packed samples by themselves. They keep one state for each row,
as transformers' caches do. They accept any other keyword, since models pass all of theirs on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.integrations.transformers.recurrent import samples
from npu_compat.kernels.recurrent import convolution, delta_rule, state_space


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    options: dict[str, Any] = {"scale": scale, "normalize": use_qk_l2norm_in_kernel, "initial": initial_state}
    out, final = delta_rule.gated_delta_rule(
        query, key, value, g, beta, samples=samples.find(query, keywords), **options
    )
    return out, final if output_final_state else None


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    dilation: int = 1,
    **keywords: Any,
) -> Tensor:
    found = samples.find(x.mT, keywords, room=weight.shape[-1] * dilation)
    out, _ = convolution.convolve(x.mT, weight, bias, activation=_named(activation), dilation=dilation, samples=found)
    return out.mT


def dynamic_causal_conv1d_fn(x: Tensor, static: Tensor, dynamic: Tensor, **keywords: Any) -> Tensor:
    """Inkling 2's convolution, whose filter is the sum of one for each channel and one for each token and head.

    x is [batch, channels, tokens], after any cached ones. `static` is [lag, channels], and `dynamic` is
    [batch, tokens, heads, lag]. The result is [batch, tokens, channels].
    """
    _, length, heads, width = dynamic.shape
    found = samples.find(dynamic, keywords)
    row = functional.pad(x.mT, (0, 0, width - 1, 0))[:, -(length + width - 1) :].unflatten(2, (heads, -1))
    out = torch.zeros_like(row[:, :length], dtype=torch.float32)
    for lag in range(width):
        factors = static[lag].float().view(heads, -1) + dynamic[..., lag, None].float()
        if found is not None:
            earlier = torch.cat([found[:, :1].expand(-1, lag), found], 1)[:, :length]
            factors = factors * (found == earlier)[..., None, None]
        out = torch.addcmul(out, row[:, width - 1 - lag :][:, :length], factors)
    return out.flatten(2)


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    tokens = x[:, None] if x.dim() == 2 else x.mT
    out = convolution.update(tokens, conv_state, weight, bias, _named(activation))
    return out[:, 0] if x.dim() == 2 else out.mT


def _named(activation: str | None) -> convolution.Activation:
    if activation in (None, "silu", "swish"):
        return convolution.activation_named(activation)
    from transformers.activations import ACT2FN

    return ACT2FN[activation]


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    return_final_states: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    dt = state_space.time_steps(dt, dt_bias, dt_softplus, dt_limit)
    found = samples.find(x, keywords)
    out, final = state_space.chunk_scan(x, dt, A, B, C, D=D, gate=z, initial=initial_states, samples=found)
    return (out, final) if return_final_states else out


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    dt = state_space.time_steps(delta.mT, delta_bias, delta_softplus)
    B, C, gate = B.mT[:, :, None], C.mT[:, :, None], None if z is None else z.mT
    out, final = state_space.selective_scan(u.mT, dt, A, B, C, D=D, gate=gate, samples=samples.find(u.mT, keywords))
    return (out.mT, final) if return_last_state else out.mT


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    **keywords: Any,
) -> Tensor:
    return state_space.update(state, x, state_space.time_steps(dt, dt_bias, dt_softplus), A, B, C, D, z)


def _whole_layer(*args: Any, **keywords: Any) -> None:
    """None makes the model go step by step. The one call would skip `out_proj` and the norm, with their adapters."""


BY_NAME: dict[str, Callable[..., Any]] = {
    "chunk_gated_delta_rule": gated_delta_rule,
    "fused_recurrent_gated_delta_rule": gated_delta_rule,
    "chunk_kda": gated_delta_rule,
    "fused_recurrent_kda": gated_delta_rule,
    "causal_conv1d_fn": causal_conv1d_fn,
    "dynamic_causal_conv1d_fn": dynamic_causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d_update,
    "mamba_chunk_scan_combined": mamba_chunk_scan_combined,
    "selective_scan_fn": selective_scan_fn,
    "selective_state_update": selective_state_update,
    "mamba_split_conv1d_scan_combined": _whole_layer,
    "mamba_inner_fn": _whole_layer,
}
