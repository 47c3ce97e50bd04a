"""The recurrent layers, one token and one sample at a time. They share no code with the kernels."""

import itertools

import torch
from torch.nn.functional import silu


def _by_sample(advance, lengths, initial):
    """`advance(state, t)` gives token t's output and the next state. Returns [tokens, ...] and [samples, ...]."""
    outs, finals = [], []
    for state, end, length in zip(initial, itertools.accumulate(lengths), lengths, strict=True):
        for t in range(end - length, end):
            out, state = advance(state, t)
            outs.append(out)
        finals.append(state)
    return torch.stack(outs), torch.stack(finals)


def delta_rule(q, k, v, log_decay, beta, initial, lengths, normalize=True):
    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], 1) for each in (q, k))
    if normalize:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    decay = log_decay.exp().reshape(*v.shape[:2], -1, 1)

    def advance(state, t):
        state = state * decay[t]
        error = v[t] - (k[t, :, :, None] * state).sum(1)
        state = state + beta[t, :, None, None] * k[t, :, :, None] * error[:, None]
        return (q[t, :, :, None] * state).sum(1) / q.shape[-1] ** 0.5, state

    return _by_sample(advance, lengths, initial)


def mamba_2(x, dt, A, B, C, D, gate, initial, lengths):
    B, C = (each.repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (B, C))

    def advance(state, t):
        state = state * (dt[t] * A).exp()[:, None, None] + (dt[t, :, None] * x[t])[..., None] * B[t, :, None]
        return ((state * C[t, :, None]).sum(-1) + D[:, None] * x[t]) * silu(gate[t]), state

    return _by_sample(advance, lengths, initial)


def mamba_1(x, dt, A, B, C, D, gate, initial, lengths):
    B, C = (each.repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (B, C))

    def advance(state, t):
        state = state * (dt[t, :, None] * A).exp() + (dt[t] * x[t])[:, None] * B[t]
        return ((state * C[t]).sum(-1) + D * x[t]) * silu(gate[t]), state

    return _by_sample(advance, lengths, initial)


def convolution(x, weight, bias, initial, lengths):
    def advance(state, t):
        state = torch.cat([state[:, 1:], x[t, :, None]], 1)
        return silu((state * weight).sum(1) + bias), state

    return _by_sample(advance, lengths, initial)
