"""Between padded batches and packed tokens."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor


def rearrange(*args: Any, **axes: Any) -> Any:
    """einops' function, which models import from here. einops comes with flash-attn, but is optional for us."""
    return importlib.import_module("einops").rearrange(*args, **axes)


def repeat(*args: Any, **axes: Any) -> Any:
    return importlib.import_module("einops").repeat(*args, **axes)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


class IndexFirstAxis:
    apply = staticmethod(index_first_axis)


class IndexPutFirstAxis:
    apply = staticmethod(index_put_first_axis)


class IndexFirstAxisResidual:
    apply = staticmethod(index_first_axis_residual)


def _packed(hidden_states: Tensor, is_token: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if is_token.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"the attention mask is {list(is_token.shape)}, but hidden_states is {list(hidden_states.shape)}"
        )
    indices = is_token.flatten().nonzero()[:, 0]
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0).int(), (1, 0))
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """(tokens, their indices, cu_seqlens, longest length, used lengths). `unused_mask` marks places to keep too."""
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_packed(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of `attention_mask_in_length` lists the lengths of that row's samples, then zeros."""
    lengths = attention_mask_in_length
    is_token = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, is_token, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The reverse of `unpad_input`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
