"""causal-conv1d's two functions. Their tensors are [batch, channels, tokens]."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.kernels.recurrent import convolution, slots


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor | None]:
    """A token whose `seq_idx` is negative is padding, and its output is zero."""
    kept = weight.shape[-1] - 1 if return_final_states else None
    function = convolution.activation_named(activation)
    out, final = convolution.convolve(
        x.mT, weight, bias, activation=function, initial=initial_states, samples=seq_idx, state_length=kept
    )
    out = (out if seq_idx is None else out.masked_fill(seq_idx[..., None] < 0, 0)).mT
    out = out.mT.contiguous().mT if x.stride(1) == 1 else out.contiguous()  # Callers view it as they would view x.
    if final is not None and final_states_out is not None:
        final = final_states_out.copy_(final)
    return (out, final) if return_final_states else out


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """With `cache_seqlens`, each state is a ring, and the new tokens are written at that count modulo its length."""
    tokens, function = x[:, None] if x.dim() == 2 else x.mT, convolution.activation_named(activation)

    def advance(state: Tensor) -> Tensor:
        if cache_seqlens is None:
            return convolution.update(tokens, state, weight, bias, function)
        size = state.shape[-1]
        oldest_first = (cache_seqlens[:, None, None].long() + torch.arange(size, device=x.device)) % size
        in_order = state.gather(2, oldest_first.expand_as(state))
        out = convolution.update(tokens, in_order, weight, bias, function)
        state.scatter_(2, ((oldest_first + tokens.shape[1]) % size).expand_as(state), in_order)
        return out

    out = slots.advance(conv_state, conv_state_indices, advance)
    return (out[:, 0] if x.dim() == 2 else out.mT).contiguous()
