"""Mamba-1's selective scan and Mamba-2's chunked scan.

Each channel has a state vector. `step` is the definition of both. In Mamba-1 every element of the state decays at its
own rate. In Mamba-2 a head's channels share one rate, which turns the work within a chunk into matrix products.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels.precision import cast, without_autocast
from npu_compat.kernels.recurrent import checks
from npu_compat.kernels.recurrent.chunks import Chunks, pairwise_decay, recomputed, state_dtype
from npu_compat.kernels.recurrent.linear_scan import linear_scan
from npu_compat.kernels.recurrent.packing import starts_of

# Mamba-1 holds a state for every token, so it takes the row in segments of this many state elements: 128 MiB.
SEGMENT_ELEMENTS = 2**25


def time_steps(dt: Tensor, bias: Tensor | None, softplus: bool, limit: tuple[float, float] | None = None) -> Tensor:
    """The length of each token's step, from the layer's raw projection."""
    dt = cast(dt, state_dtype(dt))
    dt = dt if bias is None else dt + bias
    dt = functional.softplus(dt) if softplus else dt
    is_within_limit = limit is None or (softplus and limit[0] <= 0 and limit[1] == float("inf"))
    return dt if limit is None or is_within_limit else dt.clamp(*limit)


def step(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, gate: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One token's output and the next state.

    The state is [batch, heads, width, state size]. x, dt and the gate are [batch, heads, width]. A is
    [heads, width, state size], B and C are [batch, groups, state size], and D is [heads, width].
    """
    dtype = state_dtype(x)
    # Mamba-2 passes its one rate for each head as an expanded view, whose exponential need not be repeated.
    A = A[..., :1] if A.stride(-1) == 0 else A
    with without_autocast(x):
        decayed = cast(state, dtype) * (dt[..., None] * A).exp()
        by_group = decayed.reshape(len(x), B.shape[1], -1, state.shape[-1])
        by_group = torch.addcmul(by_group, (dt * x).reshape(*by_group.shape[:3], 1), cast(B, dtype)[:, :, None])
        out = (by_group @ cast(C, dtype)[..., None]).view(x.shape)
    return _with_skip_and_gate(out, x, D, gate), by_group.reshape(state.shape)


def update(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, gate: Tensor | None
) -> Tensor:
    """`step`, which writes the next state in place. Mamba-1 leaves out the dimensions of heads and groups."""
    checks.require_shape("x", x, state.shape[:-1])
    checks.require_shape("dt", dt, x.shape)
    checks.require_shape("A", A, state.shape[1:])
    checks.require_shape("C", C, B.shape)
    checks.require_shape("D", D, x.shape[1:])
    checks.require_shape("z", gate, x.shape)
    checks.require_shape("B", B, (len(x), *B.shape[1:-1], state.shape[-1]))
    B, C = (each if each.dim() == 3 else each[:, None] for each in (B, C))
    checks.require_groups(x.shape[1], B.shape[1])
    # Autograd may keep the old state, which is about to be overwritten.
    out, after = step(state.clone() if torch.is_grad_enabled() else state, x, dt, A, B, C, D, gate)
    state.copy_(after)
    return out


def _with_skip_and_gate(out: Tensor, x: Tensor, D: Tensor | None, gate: Tensor | None) -> Tensor:
    out = out if D is None else out + x * cast(D, out.dtype)
    out = out if gate is None else out * functional.silu(cast(gate, out.dtype))
    return cast(out, x.dtype)


def chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    gate: Tensor | None = None,
    initial: Tensor | None = None,
    samples: Tensor | None = None,
    bounds: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba-2's output, shaped like x, and the final states.

    x and the gate are [batch, tokens, heads, width], dt is [batch, tokens, heads], and A is [heads]. B and C are
    [batch, tokens, groups, state size]. D is [heads] or [heads, width]. States are [rows or samples, heads, width,
    state size].
    """
    checks.require_layout("x", x, "batch", "tokens", "heads", "width")
    checks.require_layout("B", B, "batch", "tokens", "groups", "state size")
    (batch, length, heads, width), (groups, size) = x.shape, B.shape[2:]
    checks.require_groups(heads, groups)
    checks.require_shape("dt", dt, (batch, length, heads))
    checks.require_shape("A", A, (heads,))
    checks.require_shape("B", B, (batch, length, groups, size))
    checks.require_shape("C", C, B.shape)
    checks.require_shape("D", D, (heads,), (heads, width))
    checks.require_shape("z", gate, x.shape)
    state_shape = (checks.count_states(x, samples, bounds), heads, width, size)
    checks.require_shape("initial_states", initial, state_shape)

    dtype = state_dtype(x)
    chunks, dt = Chunks(length, samples, bounds, dtype), cast(dt, dtype)[..., None]
    with without_autocast(x):
        # A group's heads lie side by side in the last dimension, so that one product with B or C serves them all.
        inputs = chunks.split((x * dt).unflatten(2, (groups, -1)).flatten(3)).unflatten(2, (-1, width))
        log_decay = chunks.split_log_decay(dt * A[:, None]).unflatten(0, (len(inputs), -1))
        B, C = chunks.split(B), chunks.split(C)
        decay, from_start = pairwise_decay(log_decay), log_decay.cumsum(2).exp()
        within_chunk = (decay * (C @ B.mT)[:, None]) @ inputs.transpose(1, 2)

        gains = ((inputs * decay[:, :, -1].mT[..., None]).flatten(2).mT @ B).view(chunks.count, -1, width, size)
        gains = functional.pad(gains, (0, 0, 0, 0, 0, 0, 1, 0))
        if initial is not None:
            gains[chunks.initial] = cast(initial, dtype).reshape(-1, *gains.shape[1:])
        whole_decay = functional.pad(from_start[:, :, -1].reshape(chunks.count, -1), (0, 0, 1, 0))
        states = linear_scan(whole_decay[..., None, None], gains)
        from_state = (C @ states[:-1].view(len(C), -1, size).mT).view_as(inputs)
        out = torch.addcmul(within_chunk.transpose(1, 2), from_state, from_start.transpose(1, 2))
        out = chunks.join(out.flatten(2), batch, dtype).view(x.shape)
    skip = None if D is None else D.reshape(heads, -1)
    return _with_skip_and_gate(out, x, skip, gate), states[chunks.final].clone().view(state_shape)


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    gate: Tensor | None = None,
    initial: Tensor | None = None,
    samples: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba-1's output, shaped like x, and each row's final state.

    x, dt and the gate are [batch, tokens, channels], A is [channels, state size], and D is [channels]. B and C are
    [batch, tokens, groups, state size], or shaped like A if they are constant. States are
    [batch, channels, state size].
    """
    if A.is_complex():
        raise NotImplementedError("the selective scan on an NPU takes a real A, not a complex one")
    checks.require_layout("u", x, "batch", "tokens", "channels")
    (batch, length, channels), size = x.shape, A.shape[-1]
    checks.require_shape("delta", dt, x.shape)
    checks.require_shape("A", A, (channels, size))
    for name, matrix in ("B", B), ("C", C):
        groups = matrix.shape[2] if matrix.dim() == 4 else 1
        checks.require_groups(channels, groups)
        checks.require_shape(name, matrix, (batch, length, groups, size), (channels, size))
    checks.require_shape("D", D, (channels,))
    checks.require_shape("z", gate, x.shape)
    checks.require_shape("the initial state", initial, (checks.count_states(x, samples, None), channels, size))

    dtype = state_dtype(x)
    state = x.new_zeros(batch, channels, size, dtype=dtype) if initial is None else cast(initial, dtype)
    if not length:
        return torch.zeros_like(x), state
    span = max(1, SEGMENT_ELEMENTS // max(1, state.numel()))
    count = -(-length // span)

    def segments(tensor: Tensor | None) -> tuple[Tensor | None, ...]:
        return (tensor,) * count if tensor is None or tensor.dim() == 2 else tensor.transpose(0, 1).split(span)

    starts = None if samples is None else starts_of(samples)[..., None, None]
    outs = []
    for segment in zip(*map(segments, (x, cast(dt, dtype), cast(B, dtype), cast(C, dtype), starts)), strict=True):
        out, state = recomputed(_scan_segment, state, A, *segment)
        outs.append(out)
    return _with_skip_and_gate(torch.cat(outs).transpose(0, 1), x, D, gate), state


def _scan_segment(
    state: Tensor, A: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Tokens are the first dimension here."""
    decay = (dt[..., None] * A).exp()
    decay = decay if starts is None else decay.masked_fill(starts, 0)
    gains = _times((dt * x)[..., None], B)
    states = linear_scan(decay, torch.cat([torch.addcmul(gains[:1], decay[:1], state), gains[1:]]))
    return _times(states, C).sum(-1), states[-1].clone()


def _times(by_channel: Tensor, matrix: Tensor) -> Tensor:
    """Multiplies each channel by its group's row of B or C."""
    if matrix.dim() == 2:
        return by_channel * matrix
    return (by_channel.unflatten(2, (matrix.shape[2], -1)) * matrix.unsqueeze(3)).flatten(2, 3)
