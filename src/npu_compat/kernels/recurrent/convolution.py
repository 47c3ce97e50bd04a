"""The short causal convolution that precedes a scan, with one filter for each channel.

It is a sum of shifted copies of the row. `conv1d` cannot keep samples apart, and before torch_npu 2.10 a graph cannot
capture it. A state holds the latest inputs, oldest first, as [rows or samples, channels, state length].
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels.precision import cast, upcast
from npu_compat.kernels.recurrent import checks, constants
from npu_compat.kernels.recurrent.chunks import is_traced, state_dtype
from npu_compat.kernels.recurrent.packing import Spread
from npu_compat.torch_internals import backward

Activation = Callable[[Tensor], Tensor] | None


def activation_named(name: str | None) -> Activation:
    if name not in (None, "silu", "swish"):
        raise NotImplementedError(f"the convolution's activation must be None, silu or swish, not {name!r}")
    return None if name is None else functional.silu


def step(window: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """The definition: one token's output from the latest inputs, as [..., channels, width], in float32."""
    zero = constants.on_device(window, state_dtype(window), constants.filled, 1, 0.0)
    out = torch.addcmul(zero, window, weight).sum(-1)  # The zero makes the products float32, with no launch for a cast.
    out = out if bias is None else out + bias
    return out if activation is None else activation(out)


def update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """The output for a few new tokens, as [batch, tokens, channels]. They are shifted into `state`, in place."""
    _check(x, weight, bias, state, len(x))
    length, width = x.shape[1], weight.shape[1]
    row = torch.cat([state, x.mT], -1)
    state.copy_(row[..., length:])
    return cast(step(row.unfold(-1, width, 1)[:, :, -length:].transpose(1, 2), weight, bias, activation), x.dtype)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation = None,
    dilation: int = 1,
    initial: Tensor | None = None,
    samples: Tensor | None = None,
    bounds: Tensor | None = None,
    state_length: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the final states if `state_length` is given.

    x is [batch, tokens, channels], and the weight is [channels, width].
    """
    _check(x, weight, bias, initial, checks.count_states(x, samples, bounds))
    length, final = x.shape[1], None
    room = max(state_length or 0, (weight.shape[1] - 1) * dilation)
    if initial is not None:
        initial = functional.pad(cast(initial, x.dtype), (room - initial.shape[-1], 0)).mT
    if bounds is not None:
        spread = Spread(bounds, length, unit=1, gap=room)
        row, offsets = spread.apart(x), torch.arange(room, device=x.device)
        if initial is not None:
            row = row.index_copy(1, (spread.gaps[:-1, None] + offsets).flatten(), initial.flatten(0, 1)[None])
        out = spread.together(_sum_of_shifts(row, weight, bias, None, dilation))
        if state_length is not None:
            latest = spread.gaps[1:, None] - state_length + offsets[:state_length]
            final = row[0].index_select(0, latest.flatten()).unflatten(0, latest.shape).mT
    else:
        row = x
        if initial is not None or state_length is not None:
            row = functional.pad(x, (0, 0, room, 0)) if initial is None else torch.cat([initial, x], 1)
            samples = None if samples is None else torch.cat([samples[:, :1].expand(-1, room), samples], 1)
        out = _sum_of_shifts(row, weight, bias, samples, dilation)
        out = out if row is x else out[:, room:]
        if state_length is not None:
            first = row.shape[1] - state_length
            is_kept = True if samples is None else (samples[:, first:] == samples[:, -1:])[..., None]
            final = (row[:, first:] * is_kept).mT
    return cast(out if activation is None else activation(out), x.dtype), final


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, count: int) -> None:
    checks.require_layout("x", x, "batch", "tokens", "channels")
    channels, width = x.shape[2], weight.shape[-1]
    checks.require_shape("weight", weight, (channels, width))
    checks.require_shape("bias", bias, (channels,))
    if state is not None:
        checks.require_shape("the convolution's state", state, (count, channels, max(width - 1, state.shape[-1])))


class _Tap(NamedTuple):
    """An entry of the filter that reaches an earlier token."""

    place: int
    distance: int
    is_same_sample: Tensor | None

    def within_samples(self, x: Tensor) -> Tensor:
        return x if self.is_same_sample is None else x * self.is_same_sample


def _sum_of_shifts(x: Tensor, weight: Tensor, bias: Tensor | None, samples: Tensor | None, dilation: int) -> Tensor:
    taps, width = [], weight.shape[1]
    for place in range(width - 1):
        distance = (width - 1 - place) * dilation
        if distance < x.shape[1]:
            is_same = None if samples is None else (samples[:, distance:] == samples[:, :-distance])[..., None]
            taps.append(_Tap(place, distance, is_same))
    return (_forward if is_traced() else _SumOfShifts.apply)(x, weight, bias, taps)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, taps: list[_Tap]) -> Tensor:
    wide = upcast(x)
    factors = cast(weight, wide.dtype).T
    out = wide * factors[-1] if bias is None else torch.addcmul(cast(bias, wide.dtype), wide, factors[-1])
    for tap in taps:
        out[:, tap.distance :].addcmul_(tap.within_samples(wide[:, : -tap.distance]), factors[tap.place])
    return out


class _SumOfShifts(torch.autograd.Function):
    """Keeps only the input for the backward pass, where autograd would keep a float32 copy for each tap."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, taps: list[_Tap]) -> Tensor:
        ctx.taps = taps
        ctx.save_for_backward(x, weight)
        return _forward(x, weight, bias, taps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = backward.saved_tensors(ctx)
        _, needs_weight, needs_bias, _ = ctx.needs_input_grad
        factors = cast(weight, grad.dtype).T
        d_x, d_factors = grad * factors[-1], []
        for tap in ctx.taps:
            later = tap.within_samples(grad[:, tap.distance :])
            d_x[:, : -tap.distance].addcmul_(later, factors[tap.place])
            if needs_weight:
                d_factors.append((later * x[:, : -tap.distance]).sum((0, 1)))
        d_weight = None
        if needs_weight:
            out_of_reach = [torch.zeros_like(factors[0]) for _ in range(len(factors) - 1 - len(ctx.taps))]
            d_weight = torch.stack([*out_of_reach, *d_factors, (grad * x).sum((0, 1))], 1)
        return d_x, d_weight, grad.sum((0, 1)) if needs_bias else None, None
