"""The layers of hybrid models, on two packed samples. The reference takes one token at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels.recurrent import convolution, delta_rule, state_space
from npu_compat.selftest.checks.common import Setting, Yields, compare, random

# The first sample crosses a chunk's edge, and the second is shorter than the convolution.
_LENGTHS = (70, 2)
_TOKENS, _HEADS, _WIDTH = sum(_LENGTHS), 2, 32


def _samples(x: Tensor) -> Tensor:
    return torch.repeat_interleave(torch.tensor(_LENGTHS))[None].to(x.device)


def _token_by_token(step: Callable[..., tuple[Tensor, Tensor]], empty: Tensor, *rows: Tensor) -> Tensor:
    outs, state = [], empty
    for place, token in enumerate(zip(*(row[0] for row in rows), strict=True)):
        out, state = step(empty if place == _LENGTHS[0] else state, *token)
        outs.append(out)
    return torch.stack(outs)[None]


def gated_delta_rule(setting: Setting) -> Yields:
    """The decay is one number for each head, and then, as in KDA, one for each channel."""

    def on_card(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return delta_rule.gated_delta_rule(q, k, v, g.squeeze(-1), beta[..., 0], normalize=True, samples=_samples(q))[0]

    def step(state: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = (each[:, None] for each in token)
        return delta_rule.step(state, q, k, v, g, beta, _WIDTH**-0.5)

    def on_cpu(q: Tensor, k: Tensor, *rest: Tensor) -> Tensor:
        q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
        return _token_by_token(step, q.new_zeros(_HEADS, _WIDTH, _WIDTH), q, k, *rest).squeeze(3)

    for label, channels in ("by head", 1), ("by channel", _WIDTH):
        inputs = {name: random(1, _TOKENS, _HEADS, _WIDTH) for name in "qkv"}
        inputs |= {"g": -torch.rand(1, _TOKENS, _HEADS, channels) / 4, "beta": torch.rand(1, _TOKENS, _HEADS, 1)}
        yield from compare(label, on_card, on_cpu, inputs)


def state_spaces(setting: Setting) -> Yields:
    """Mamba-1's scan gives Mamba-2's result when a head's channels share their rates."""

    def mamba_2(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        return state_space.chunk_scan(x, dt, A, B, C, samples=_samples(x))[0]

    def mamba_1(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        dt, A = dt[..., None].expand_as(x).flatten(2), A[:, None, None].expand(-1, _WIDTH, _WIDTH).flatten(0, 1)
        return state_space.selective_scan(x.flatten(2), dt, A, B, C, samples=_samples(x))[0].reshape(x.shape)

    def on_cpu(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        def step(state: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
            x, dt, B, C = (each[None] for each in token)
            return state_space.step(state, x, dt[..., None], A[:, None, None], B, C, None, None)

        return _token_by_token(step, x.new_zeros(1, _HEADS, _WIDTH, _WIDTH), x, dt, B, C).squeeze(2)

    inputs = {"x": random(1, _TOKENS, _HEADS, _WIDTH), "dt": torch.rand(1, _TOKENS, _HEADS), "A": -torch.rand(_HEADS)}
    inputs |= {name: random(1, _TOKENS, 1, _WIDTH) for name in "BC"}
    yield from compare("Mamba-2", mamba_2, on_cpu, inputs)
    yield from compare("Mamba-1", mamba_1, on_cpu, inputs)


def short_convolution(setting: Setting) -> Yields:
    """The convolution starts again at each sample."""

    def on_card(x: Tensor, weight: Tensor) -> Tensor:
        return convolution.convolve(x, weight, activation=functional.silu, samples=_samples(x))[0]

    def on_cpu(x: Tensor, weight: Tensor) -> Tensor:
        parts = [functional.pad(part.mT, (3, 0)) for part in x.split(list(_LENGTHS), 1)]
        return functional.silu(
            torch.cat([functional.conv1d(part, weight[:, None], groups=_WIDTH) for part in parts], 2)
        ).mT

    return compare("", on_card, on_cpu, {"x": random(1, _TOKENS, _WIDTH), "weight": random(_WIDTH, 4)})
