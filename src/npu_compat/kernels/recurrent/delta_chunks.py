"""The delta rule's pass over the chunks, forward and backward.

Tensors are [chunks * batch * heads, size, width]. For a chunk that begins with the state S:

    residual = v - (k * from_start) @ S              what S fails to predict
    update = solve(I + beta * kk, beta * residual)   what each token writes, given the earlier writes of its chunk
    out = scale * ((q * from_start) @ S + qk @ update)
    next S = from_start[-1] * S + (k * to_end).T @ update

The next state is affine in S: `carry @ S + gain`. Only that recurrence is a loop, with one launch for each chunk in
each direction. The backward pass is written out, since autograd would keep twice as much memory.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels.precision import without_autocast
from npu_compat.kernels.recurrent import constants
from npu_compat.kernels.recurrent.chunks import Chunks, is_traced
from npu_compat.torch_internals import backward


def scan(chunks: Chunks, scale: float, *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the final states. `tensors` are those of `_forward`."""
    if is_traced():
        return _forward(chunks, scale, *tensors)[:2]  # type: ignore[arg-type]
    return _Scan.apply(chunks, scale, *tensors)


def _forward(
    chunks: Chunks,
    scale: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    qk: Tensor,
    kk: Tensor,
    from_start: Tensor,
    to_end: Tensor,
    initial: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output and the final states; then, for the backward pass, the state before each chunk and the inverse."""
    inverse = _unit_lower_inverse(beta * kk)
    writer = (k * to_end).mT @ (inverse * beta.mT)
    carry = _carry(writer, k * from_start, from_start)
    states = _states(chunks, carry, writer, v, initial)
    del carry, writer
    before = states[:-1].flatten(0, 1)
    update = inverse @ (torch.baddbmm(v, k * from_start, before, alpha=-1) * beta)
    out = torch.baddbmm((q * from_start) @ before, qk, update, beta=scale, alpha=scale)
    return out, states[chunks.final].clone(), before, inverse


def _unit_lower_inverse(lower: Tensor) -> Tensor:
    """The inverse of I + lower, by doubling the size of the diagonal blocks that are solved.

    A series in the powers of `lower` would take fewer launches, but it overflows when neighbouring keys are alike.
    """
    size = lower.shape[-1]
    smallest, *larger = constants.on_device(lower, lower.dtype, constants.halves, size)
    inverse = torch.addcmul(constants.on_device(lower, lower.dtype, _identity, size), lower, smallest, value=-1)
    for joining in larger:
        inverse = torch.baddbmm(inverse, inverse, (lower * joining) @ inverse, alpha=-1)
    return inverse


def _identity(device: torch.device, size: int) -> Tensor:
    return torch.eye(size, device=device)


def _carry(writer: Tensor, decayed_keys: Tensor, from_start: Tensor) -> Tensor:
    carry = (writer @ decayed_keys).neg_()
    carry.diagonal(0, 1, 2).add_(from_start[:, -1])
    return carry


def _states(chunks: Chunks, carry: Tensor, writer: Tensor, v: Tensor, initial: Tensor | None) -> Tensor:
    """[chunks + 1, batch * heads, key width, value width]. Each begins as its gain, and the loop adds the rest."""
    carry = carry.unflatten(0, (chunks.count, -1))
    states = v.new_zeros(chunks.count + 1, *carry.shape[1:3], v.shape[-1])
    may_overwrite = not (torch.is_grad_enabled() or is_traced())
    if may_overwrite:
        torch.bmm(writer, v, out=states[1:].flatten(0, 1))
    else:
        states = torch.cat([states[:1], (writer @ v).view_as(states[1:])])
    if initial is not None:
        states[chunks.initial] = initial.reshape(-1, *states.shape[1:])
    each = list(states.unbind())
    for n, factor in enumerate(carry.unbind()):
        if may_overwrite:
            each[n + 1].baddbmm_(factor, each[n])
        else:
            each[n + 1] = torch.baddbmm(each[n + 1], factor, each[n])
    return states if may_overwrite else torch.stack(each)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: Chunks, scale: float, *tensors: Any) -> tuple[Tensor, Tensor]:
        out, final, before, inverse = _forward(chunks, scale, *tensors)
        ctx.chunks, ctx.scale = chunks, scale
        ctx.save_for_backward(before, inverse, *tensors)
        return out, final

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        before, inverse, *tensors = backward.saved_tensors(ctx)
        with without_autocast(d_out):
            if torch.is_grad_enabled():
                formula = functools.partial(_forward, ctx.chunks, ctx.scale)
                return None, None, *_differentiable_gradients(formula, (d_out, d_final), tensors)
            return None, None, *_backward(ctx.chunks, d_out * ctx.scale, d_final, before, inverse, *tensors)


def _differentiable_gradients(formula: Any, grads: tuple[Tensor, Tensor], tensors: list[Any]) -> list[Tensor | None]:
    # Views keep the inputs apart, where one was computed from another.
    tensors = [None if each is None else each.view_as(each) for each in tensors]
    wanted = [each for each in tensors if each is not None and each.requires_grad]
    results = [pair for pair in zip(formula(*tensors)[:2], grads, strict=True) if pair[0].requires_grad]
    outputs, cotangents = zip(*results, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, cotangents, create_graph=True))
    return [next(found) if each is not None and each.requires_grad else None for each in tensors]


def _backward(
    chunks: Chunks,
    d_out: Tensor,
    d_final: Tensor,
    before: Tensor,
    inverse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    qk: Tensor,
    kk: Tensor,
    from_start: Tensor,
    to_end: Tensor,
    initial: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """The gradient of each tensor from q on. Large tensors are deleted after their last use, to keep the peak low."""
    # A state's gradient comes from its own chunk's output, and from the next state through the carry.
    solver, decayed_keys, d_update = inverse * beta.mT, k * from_start, qk.mT @ d_out
    d_states = before.new_zeros(chunks.count + 1, len(before) // chunks.count, *before.shape[1:])
    d_before, d_after = d_states[:-1].flatten(0, 1), d_states[1:].flatten(0, 1)
    d_states[chunks.final] = d_final
    d_before.baddbmm_((q * from_start).mT, d_out).baddbmm_(decayed_keys.mT, solver.mT @ d_update, alpha=-1)
    carry = _carry((k * to_end).mT @ solver, decayed_keys, from_start).unflatten(0, (chunks.count, -1))
    for n in reversed(range(chunks.count)):
        d_states[n].baddbmm_(carry[n].mT, d_states[n + 1])
    del carry, solver
    d_initial = None if initial is None else d_states[chunks.initial].clone().view(initial.shape)
    d_whole_decay = (before * d_after).sum(-1).sum_to_size(from_start[:, -1].shape)

    # The gradients of the triangular solve.
    residual = torch.baddbmm(v, decayed_keys, before, alpha=-1)
    update = inverse @ (residual * beta)
    d_solved = inverse.mT @ d_update.baddbmm_(k * to_end, d_after)
    d_beta = residual.baddbmm_(kk, update, alpha=-1).mul_(d_solved).sum(-1, keepdim=True)
    d_v = d_solved.mul_(beta)
    del residual, decayed_keys, d_update
    d_qk, d_kk, d_k = d_out @ update.mT, (d_v @ update.mT).neg_(), update @ d_after.mT
    del update, d_states, d_before, d_after

    # So far these are gradients of decayed queries and keys. `d_reader` has the opposite sign.
    d_q, d_reader = d_out @ before.mT, d_v @ before.mT
    d_to_end = (d_k * k).sum_to_size(to_end.shape)
    d_from_start = (d_q * q).addcmul_(d_reader, k, value=-1).sum_to_size(from_start.shape)
    d_from_start[:, -1].add_(d_whole_decay)
    d_k.mul_(to_end).addcmul_(d_reader, from_start, value=-1)
    return d_q.mul_(from_start), d_k, d_v, d_beta, d_qk, d_kk, d_from_start, d_to_end, d_initial
