"""A language model's cross-entropy in float32, a few rows at a time, with or without the projection before it.

The forward pass works out the gradients while each chunk's probabilities are at hand, and the backward pass only scales
them. So no float32 copy of all the logits exists, and the caller may go on to change the logits in place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels.gradients import differentiable_gradients
from npu_compat.kernels.precision import cast, without_autocast
from npu_compat.torch_internals import backward, modes

# A chunk holds about 8 bytes for each logit, or 14 with its projection. These counts keep that near 1 byte overall.
_CHUNKS, _PROJECTED_CHUNKS = 8, 16


class Targets(NamedTuple):
    labels: Tensor
    """One for each row."""
    ignore_index: int
    divisor: Tensor
    """The sum of the losses is divided by this float32 scalar."""


def targets_of(labels: Tensor, ignore_index: int, divisor: Tensor | float | None) -> Targets:
    """Without a divisor, the loss is the mean over the labels that are not ignored."""
    if divisor is None:
        divisor = (labels != ignore_index).sum()
    elif not isinstance(divisor, Tensor):
        divisor = labels.new_full((), divisor, dtype=torch.float32)
    return Targets(labels, ignore_index, divisor.to(labels.device, torch.float32))


def cross_entropy(logits: Tensor, targets: Targets) -> Tensor:
    """`logits` is [rows, classes]."""
    with without_autocast(logits):
        return _CrossEntropy.apply(logits, targets, torch.is_grad_enabled() and logits.requires_grad)


def projected_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Targets,
    finish: Callable[[Tensor], Tensor],
    predictions: list[Tensor] | None = None,
) -> Tensor:
    """The loss of ``finish(linear(hidden, weight, bias))``, where `finish` works on each logit by itself.

    The operands share a dtype. `predictions` is given the likeliest class of each row, a chunk at a time.
    """
    with without_autocast(hidden):
        return _Projected.apply(hidden, weight, bias, targets, finish, predictions, torch.is_grad_enabled())


def _plain(logits: Tensor, targets: Targets) -> Tensor:
    total = functional.cross_entropy(logits.float(), targets.labels, ignore_index=targets.ignore_index, reduction="sum")
    return total / targets.divisor


class _Chunker:
    """Splits rows, and gives the loss of each chunk with the gradient of its logits."""

    def __init__(self, targets: Targets, chunks: int, dtype: torch.dtype) -> None:
        labels, self._ignore_index, divisor = targets
        self.rows = -(-len(labels) // chunks)
        is_ignored = (labels == self._ignore_index)[:, None]
        divisor = divisor.masked_fill(divisor == 0, 1)
        # In float16 the divided gradient would underflow, so the division waits for the backward pass's loss scale.
        self.late_divisor = divisor if dtype == torch.float16 else None
        factors = (~is_ignored).float() if dtype == torch.float16 else (~is_ignored) / divisor
        per_row = (labels, labels[:, None].masked_fill(is_ignored, 0), torch.full_like(factors, -1), factors)
        self._parts = list(zip(*(each.split(self.rows) for each in per_row), strict=True))
        self.losses: list[Tensor] = []

    def add(self, logits: Tensor, with_gradient: bool) -> Tensor:
        labels, columns, minus_ones, factors = self._parts[len(self.losses)]
        scores = logits.float().log_softmax(-1)
        self.losses.append(functional.nll_loss(scores, labels, ignore_index=self._ignore_index, reduction="sum"))
        # Selective checkpointing may have kept the scores, so they must not change in place.
        return scores.exp().scatter_add_(1, columns, minus_ones).mul_(factors) if with_gradient else scores


def _scaled(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """The saved gradients times `grad`, multiplied in float32."""
    factor = (grad if ctx.late_divisor is None else grad / ctx.late_divisor).reshape(1)
    if backward.is_batched(grad):
        return [None if saved is None else (saved * factor).to(saved.dtype) for saved in ctx.saved_tensors]
    results: list[Tensor | None] = []
    for saved in ctx.saved_tensors:
        result = torch.empty_like(saved) if saved is not None and modes.graph_is_retained() else saved
        results.append(result)
        if saved is not None:
            for source, target in zip(saved.chunk(_CHUNKS), result.chunk(_CHUNKS), strict=True):
                target.copy_(source * factor)
    return results


def _versions(inputs: tuple[Any, ...]) -> list[int]:
    tensors = [part for each in inputs for part in (each if isinstance(each, Targets) else [each])]
    return [each._version for each in tensors if isinstance(each, Tensor) and not each.is_inference()]


def _keep_inputs(ctx: Any, *inputs: Any) -> None:
    """Only a second derivative needs the inputs. They are not saved tensors, since those must not change in place."""
    ctx.inputs, ctx.versions = inputs, _versions(inputs)


def _take_inputs(ctx: Any) -> tuple[Any, ...]:
    """The inputs if this backward pass builds a graph, and otherwise nothing."""
    inputs = ctx.inputs
    if not modes.graph_is_retained():
        ctx.inputs = None
    if not torch.is_grad_enabled() or inputs is None:
        return ()
    if _versions(inputs) != ctx.versions:
        raise RuntimeError(
            "create_graph=True needs the logits and labels of the chunked loss as they were, but one has been modified "
            "in place since. Modify a clone instead, or set NPU_COMPAT_DISABLE=chunked-loss."
        )
    return inputs


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Targets, with_gradient: bool) -> Tensor:
        chunker = _Chunker(targets, _CHUNKS, logits.dtype)
        gradient = torch.empty_like(logits) if with_gradient else None
        for start in range(0, len(logits), chunker.rows):
            rows = slice(start, start + chunker.rows)
            if gradient is None:
                chunker.add(logits[rows], False)
            else:
                gradient[rows] = chunker.add(logits[rows], True)
        _keep_inputs(ctx, logits, targets)
        ctx.late_divisor = chunker.late_divisor
        ctx.save_for_backward(gradient)
        return torch.stack(chunker.losses).sum() / targets.divisor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = _take_inputs(ctx)
        if inputs:
            return *differentiable_gradients(lambda logits: _plain(logits, inputs[1]), grad, inputs[0]), None, None
        return *_scaled(ctx, grad), None, None


class _Projected(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        finish: Callable[[Tensor], Tensor],
        predictions: list[Tensor] | None,
        is_grad_enabled: bool,
    ) -> Tensor:
        chunker = _Chunker(targets, _PROJECTED_CHUNKS, hidden.dtype)
        wanted = [is_grad_enabled and each for each in ctx.needs_input_grad[:3]]
        # An undivided float16 sum over all rows could overflow.
        total_dtype = torch.float32 if weight.dtype == torch.float16 else weight.dtype
        of_hidden = torch.empty_like(hidden) if wanted[0] else None
        of_weight = torch.zeros_like(weight, dtype=total_dtype) if wanted[1] else None
        of_bias = weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None

        def add_chunk(rows: slice) -> None:
            raw = functional.linear(hidden[rows], weight, bias).requires_grad_(any(wanted))
            with torch.set_grad_enabled(any(wanted)), modes.unobserved():
                logits = finish(raw)
            if predictions is not None:
                predictions.append(logits.argmax(-1))
            slope = chunker.add(logits, any(wanted))
            if not any(wanted):
                return
            slope = cast(slope, logits.dtype)
            if logits is not raw:
                with modes.unobserved():
                    [slope] = torch.autograd.grad(logits, raw, slope)
            if of_hidden is not None:
                of_hidden[rows] = slope @ weight
            if of_weight is not None and total_dtype == slope.dtype:
                of_weight.addmm_(slope.T, hidden[rows])
            elif of_weight is not None:
                of_weight.add_(slope.T @ hidden[rows])
            if of_bias is not None:
                of_bias.add_(slope.sum(0, dtype=torch.float32))

        for start in range(0, len(hidden), chunker.rows):
            add_chunk(slice(start, start + chunker.rows))
        _keep_inputs(ctx, hidden, weight, bias, targets, finish)
        ctx.late_divisor = chunker.late_divisor
        ctx.save_for_backward(of_hidden, of_weight, of_bias)
        return torch.stack(chunker.losses).sum() / targets.divisor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = _take_inputs(ctx)
        if inputs:
            *operands, targets, finish = inputs
            gradients = differentiable_gradients(
                lambda *each: _plain(finish(functional.linear(*each)), targets),
                grad,
                *(each for each in operands if each is not None),
            )
        else:
            gradients = _scaled(ctx, grad)
        return *gradients, *[None] * (7 - len(gradients))
