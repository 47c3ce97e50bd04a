"""CUDA's packed sequences. torch_npu keeps the padding in ``PackedSequence.data``, and its LSTM expects it there."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, registry

_Kernel = Callable[..., Any]
_aten = torch.ops.aten


def apply(edits: Edits) -> None:
    for operator in (_aten._pack_padded_sequence.default, _aten._pad_packed_sequence.default):
        is_composite = dispatcher.has_kernel(operator, "CompositeImplicitAutograd")
        registry.replace(edits, operator, dispatcher.generic_form(operator), above_autograd=is_composite)
    registry.replace(edits, _aten.lstm.data, _lstm, above_autograd=True)
    registry.replace(edits, _aten.gru.data, _gru, above_autograd=True)


def _lstm(data: Tensor, batch_sizes: Tensor, state: Sequence[Tensor], *rest: Any) -> Any:
    output, *last = _layers(torch.lstm, data, batch_sizes, state, *rest)
    # Only torch_npu's own LSTM.forward puts the sizes on the card, and it merges the output's first two dimensions.
    return output if batch_sizes.is_cpu else output.unsqueeze(1), *last


def _gru(data: Tensor, batch_sizes: Tensor, state: Tensor, *rest: Any) -> Any:
    return _layers(lambda x, states, *more: torch.gru(x, *states, *more), data, batch_sizes, [state], *rest)


def _layers(
    kernel: _Kernel,
    data: Tensor,
    batch_sizes: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Steps with the same batch size need no padding, so each such run is one call of the card's unpacked kernel."""
    runs = [(len(list(steps)), size) for size, steps in itertools.groupby(batch_sizes.tolist())]
    directions = 1 + bidirectional
    count = len(weights) // (layers * directions)

    def one_layer(own: Sequence[Tensor], x: Tensor, state: Sequence[Tensor]) -> Any:
        return kernel(x, state, own, has_biases, 1, 0.0, train, False, False)

    last_states = []
    for layer in range(layers):
        data = torch.dropout(data, dropout, train) if layer else data
        blocks = data.split([steps * size for steps, size in runs])
        blocks = [block.unflatten(0, run) for block, run in zip(blocks, runs, strict=True)]
        outputs = []
        for place in range(layer * directions, (layer + 1) * directions):
            advance = functools.partial(one_layer, weights[place * count : (place + 1) * count])
            output, state = _scan(advance, blocks, [each[place : place + 1] for each in states], place % directions > 0)
            outputs.append(output)
            last_states.append(state)
        data = torch.cat(outputs, -1)
    return data, *map(torch.cat, zip(*last_states, strict=True))


def _scan(
    advance: _Kernel, blocks: Sequence[Tensor], state: list[Tensor], reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer. A sequence that has no step in a block keeps its state."""
    outputs = []
    for block in blocks[::-1] if reverse else blocks:
        size = block.shape[1]
        output, *new = advance(block.flip(0) if reverse else block, [each[:, :size] for each in state])
        state = [torch.cat([head, each[:, size:]], 1) for head, each in zip(new, state, strict=True)]
        outputs.append((output.flip(0) if reverse else output).flatten(0, 1))
    return torch.cat(outputs[::-1] if reverse else outputs), state
