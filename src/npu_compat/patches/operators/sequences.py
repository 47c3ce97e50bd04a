"""CUDA's packed sequences. torch_npu keeps the padding in ``PackedSequence.data``, and its LSTM expects it there.

LSTM and GRU run on the padded batch, with one call of the card's unpacked kernel for each layer and direction.
https://github.com/Ascend/op-plugin/blob/517f2e7/op_plugin/ops/opapi/PackPaddedSequenceKernelNpuOpApi.cpp#L12
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, registry

_aten = torch.ops.aten
_SATURATING = 1e4  # The sigmoid of this is 1, and that of its negative is 0, in every float dtype.


def apply(edits: Edits) -> None:
    for operator in (_aten._pack_padded_sequence.default, _aten._pad_packed_sequence.default):
        is_composite = dispatcher.has_kernel(operator, "CompositeImplicitAutograd")
        registry.replace(edits, operator, dispatcher.generic_form(operator), above_autograd=is_composite)
    registry.replace(edits, _aten.lstm.data, _lstm, above_autograd=True)
    registry.replace(edits, _aten.gru.data, _gru, above_autograd=True)


class _Padding(NamedTuple):
    """How to pad the rows of a packed sequence to [steps, batch], for one direction."""

    rows: Tensor  # The packed row at each place of the flattened batch. Padding takes the row after the last.
    places: Tensor  # The place of each packed row.
    last_places: Tensor  # The place of each sequence's last step.


def _padding(batch_sizes: Tensor, reverse: bool, device: torch.device) -> _Padding:
    """In reverse, each sequence is flipped within its own length, so that the padding still comes last."""
    batch = int(batch_sizes[0])
    is_real = torch.arange(batch, device="cpu") < batch_sizes[:, None]
    lengths = is_real.sum(0)
    step, sequence = is_real.nonzero().unbind(1)
    places = (lengths[sequence] - 1 - step if reverse else step) * batch + sequence
    rows = places.new_full((is_real.numel(),), len(places))
    rows[places] = torch.arange(len(places), device="cpu")
    last_places = (lengths - 1) * batch + torch.arange(batch, device="cpu")
    return _Padding(rows.to(device), places.to(device), last_places.to(device))


def _lstm(data: Tensor, batch_sizes: Tensor, state: Sequence[Tensor], *rest: Any) -> Any:
    output, *last = _layers(_padded_lstm, data, batch_sizes, state, *rest)
    # Only torch_npu's own LSTM.forward puts the sizes on the card, and it merges the output's first two dimensions.
    return output if batch_sizes.is_cpu else output.unsqueeze(1), *last


def _gru(data: Tensor, batch_sizes: Tensor, state: Tensor, *rest: Any) -> Any:
    return _layers(_padded_gru, data, batch_sizes, [state], *rest)


def _padded_lstm(x: Tensor, is_padding: Tensor, state: list[Tensor], weights: Sequence[Tensor], *rest: Any) -> Any:
    """The kernel gives the cell only after the last step, so the cell must stay as it is during the padding.

    One more input feature, which is 1 in the padding, shuts the input gate there and opens the forget gate.
    """
    first, *others = weights
    gates = first.new_tensor([-_SATURATING, _SATURATING, 0, 0]).view(4, 1).expand(4, len(first) // 4).reshape(-1, 1)
    x = torch.cat([x, is_padding.to(x.dtype)], -1)
    output, _, cell = torch.lstm(x, state, [torch.cat([first, gates], 1), *others], *rest)
    return output, cell


def _padded_gru(x: Tensor, is_padding: Tensor, state: list[Tensor], weights: Sequence[Tensor], *rest: Any) -> Any:
    return torch.gru(x, state[0], list(weights), *rest)[:1]


def _layers(
    kernel: Callable[..., Any],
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
    paddings = [_padding(batch_sizes.cpu(), reverse, data.device) for reverse in (False, True)[: 1 + bidirectional]]
    count = len(weights) // (layers * len(paddings))
    is_padding = (paddings[0].rows == len(data)).view(len(batch_sizes), -1, 1)
    last_states = []
    for layer in range(layers):
        data = torch.dropout(data, dropout, train) if layer else data
        with_a_zero_row = torch.cat([data, data.new_zeros(1, data.shape[1])])
        outputs = []
        for place, padding in enumerate(paddings, layer * len(paddings)):
            x = with_a_zero_row.index_select(0, padding.rows).unflatten(0, is_padding.shape[:2])
            state = [each[place : place + 1] for each in states]
            own = weights[place * count : (place + 1) * count]
            output, *cell = kernel(x, is_padding, state, own, has_biases, 1, 0.0, train, False, False)
            output = output.flatten(0, 1)
            outputs.append(output.index_select(0, padding.places))
            last_states.append([output.index_select(0, padding.last_places)[None], *cell])
        data = torch.cat(outputs, -1)
    return data, *map(torch.cat, zip(*last_states, strict=True))
