"""The reference for attention: dense, in float64 on the CPU, and written without the engine's ideas."""

import itertools

import torch

from support import close


class _Model(torch.nn.Module):
    def forward(self, work):
        return work()


def in_one_pass(work):
    """Runs `work()` as a model's forward pass, within which attention reads each mask once."""
    return _Model()(work)


def boundaries(lengths, device=None):
    ends = [0, *itertools.accumulate(lengths)]
    return ends if device is None else torch.tensor(ends, dtype=torch.int32, device=device)


def ahead(queries, keys):
    """How far each key lies after each query, when the last query stands at the last key."""
    return torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)


def band(queries, keys, causal=False, window=None):
    left, right = window or (-1, -1)
    right = 0 if causal else right
    distance = ahead(queries, keys)
    return ((distance <= right) | (right < 0)) & ((-distance <= left) | (left < 0))


def packed_mask(q_lengths, k_lengths, causal=False, window=None, spans=(), span_sees="prefix", window_cuts_spans=False):
    visible = torch.zeros(sum(q_lengths), sum(k_lengths), dtype=torch.bool)
    for q_start, k_start, queries, keys in zip(
        boundaries(q_lengths), boundaries(k_lengths), q_lengths, k_lengths, strict=False
    ):
        own = visible[q_start : q_start + queries, k_start : k_start + keys]
        own[:] = band(queries, keys, causal, window)
        for start, end in spans:
            if q_start <= start < q_start + queries:
                rows = slice(start - q_start, end - q_start)
                first, last = rows.start + keys - queries, rows.stop + keys - queries
                own[rows, first:last], own[rows, last:] = True, False
                if span_sees == "itself":
                    own[rows, :first] = False
        if window_cuts_spans and window:
            own &= band(queries, keys, window=(window[0], -1))
    return visible


def packed_alibi(slopes, q_lengths, k_lengths):
    per_sample = slopes.double().expand(len(q_lengths), -1)
    distances = [ahead(queries, keys).abs() for queries, keys in zip(q_lengths, k_lengths, strict=True)]
    return torch.stack(
        [torch.block_diag(*[-s * d for s, d in zip(head, distances, strict=True)]) for head in per_sample.T]
    )


def scores(q, k, scale=None, softcap=None, bias=0.0):
    k = k.repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    result = torch.einsum("...ind,...jnd->...nij", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    return (softcap * torch.tanh(result / softcap) if softcap else result) + bias


def dense(q, k, v, visible, sinks=None, factors=1.0, **options):
    """Attention over [..., S, N, D] inputs. `factors` multiply the weights, as dropout does."""
    logits = scores(q, k, **options).masked_fill(~visible, -1e300)
    if sinks is not None:
        logits = torch.cat([logits, sinks.view(-1, 1, 1).expand(*logits.shape[:-1], 1)], -1)
    weights = logits.softmax(-1)[..., : k.shape[-3]] * visible * factors
    return torch.einsum("...nij,...jnd->...ind", weights, v.repeat_interleave(q.shape[-2] // v.shape[-2], -2))


TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def compare(function, reference, *shapes, dtype=torch.float32, device="npu"):
    """Gives both the same random tensors, and checks the output and every gradient."""
    random = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=random).to(dtype) for shape in shapes]
    host = [value.to(torch.float64, copy=True).requires_grad_() for value in values]
    placed = [value.to(device).requires_grad_() for value in values]
    actual, expected = function(*placed), reference(*host)
    assert (actual.dtype, actual.device) == (dtype, placed[0].device)
    close(actual, expected, TOLERANCE[dtype])
    grad = torch.randn(expected.shape, generator=random).to(dtype)
    wanted = torch.autograd.grad(expected, host, grad.double())
    for got, each in zip(torch.autograd.grad(actual, placed, grad.to(device)), wanted, strict=True):
        close(got, each, 2 * TOLERANCE[dtype])


def qkv(queries, keys=None, heads=(4, 2), size=16, value_size=None, batch=()):
    """The shapes of q, k and v, as [..., S, N, D]."""
    keys = queries if keys is None else keys
    return (
        (*batch, queries, heads[0], size),
        (*batch, keys, heads[1], size),
        (*batch, keys, heads[1], value_size or size),
    )


def tensors(shapes, dtype=torch.float16, device="npu"):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random).to(dtype).to(device) for shape in shapes]


def rotary_tables(positions, pairs, dtype=torch.float32):
    angles = torch.rand(positions, pairs, generator=torch.Generator().manual_seed(1)) * 6
    return angles.cos().to(dtype), angles.sin().to(dtype)


def turned(x, cos, sin, positions, interleaved=False):
    """Rotary embedding of [..., S, N, D] as a product of complex numbers."""
    pair = torch.arange(cos.shape[1])
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    turn = torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    product, out = torch.complex(x[..., real], x[..., imaginary]) * turn, x.clone()
    out[..., real], out[..., imaginary] = product.real, product.imag
    return out
