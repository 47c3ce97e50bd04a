"""Cross-entropy for each row, without a float32 copy of all the logits."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_CHUNK_LOGITS = 1 << 25


class _Settings(NamedTuple):
    smoothing: float
    logit_scale: float
    lse_square_scale: float
    ignore_index: int
    inplace_backward: bool
    group: Any


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """(losses, z_losses) in float32. The losses include the z-losses, which have no gradient of their own.

    With `process_group`, each rank holds an equal part of the vocabulary, in rank order.
    """
    if logits.dim() != 2 or labels.shape != logits.shape[:1] or labels.is_floating_point():
        raise ValueError(
            f"logits must be [rows, classes] and labels [rows] integers, not {list(logits.shape)} "
            f"and {list(labels.shape)} {labels.dtype}"
        )
    if logit_scale <= 0:
        raise ValueError(f"logit_scale must be positive, not {logit_scale}")
    if precomputed_lse is not None and precomputed_lse.shape != labels.shape:
        raise ValueError(f"precomputed_lse must be {list(labels.shape)}, not {list(precomputed_lse.shape)}")
    settings = _Settings(label_smoothing, logit_scale, lse_square_scale, ignore_index, inplace_backward, process_group)
    is_lse_valid = logit_scale == 1 and not label_smoothing
    return _CrossEntropy.apply(logits, labels, precomputed_lse if is_lse_valid else None, settings)


def _chunks(logits: Tensor, *per_row: Tensor) -> Any:
    rows = max(1, _CHUNK_LOGITS // max(1, logits.shape[1]))
    return zip(*(tensor.split(rows) for tensor in (logits, *per_row)), strict=True)


def _scaled(logits: Tensor, settings: _Settings) -> Tensor:
    return logits.float() if settings.logit_scale == 1 else logits.float() * settings.logit_scale


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, lse: Tensor | None, settings: _Settings
    ) -> tuple[Tensor, Tensor]:
        group, smoothing, classes = settings.group, settings.smoothing, logits.shape[1]
        rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        local = labels.long() - rank * classes
        column = local.clamp(0, classes - 1)
        is_here, is_ignored = column == local, labels == settings.ignore_index
        if lse is None:
            lse = torch.cat([_scaled(chunk, settings).logsumexp(1) for (chunk,) in _chunks(logits)])
        lse = lse.float()
        # The logit that the smoothed label expects.
        expected = _scaled(logits.gather(1, column[:, None])[:, 0], settings).masked_fill(~is_here, 0)
        if smoothing:
            sums = torch.cat([_scaled(chunk, settings).sum(1) for (chunk,) in _chunks(logits)])
            expected = (1 - smoothing) * expected + smoothing / (ranks * classes) * sums
        if ranks > 1:
            shares = lse.new_zeros(ranks + 1, len(lse))
            shares[rank], shares[ranks] = lse, expected
            dist.all_reduce(shares, group=group)
            lse, expected = shares[:ranks].logsumexp(0), shares[ranks]
            losses = lse - expected
        else:  # As in flash-attn, a label outside the vocabulary leaves only the smoothing's share.
            losses = torch.where(is_here, lse, smoothing * lse) - expected
        z_losses = (settings.lse_square_scale * lse.square()).masked_fill(is_ignored, 0)
        ctx.settings, ctx.all_classes = settings, ranks * classes
        ctx.save_for_backward(logits, lse, column, is_here, is_ignored)
        ctx.mark_non_differentiable(z_losses)
        return losses.masked_fill(is_ignored, 0) + z_losses, z_losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        logits, lse, column, is_here, is_ignored = ctx.saved_tensors
        settings = ctx.settings
        if torch.is_grad_enabled():
            if ctx.all_classes != logits.shape[1]:
                raise RuntimeError("cross-entropy over a split vocabulary has no second derivative (create_graph=True)")
            lse = _scaled(logits, settings).logsumexp(1)  # The saved one is not a part of the graph.
        on_label = is_here.float() * (settings.smoothing - 1)
        factors = grad.masked_fill(is_ignored, 0) * settings.logit_scale
        per_row = [each[:, None] for each in (lse, column, on_label, factors)]

        def slope_of(chunk: Tensor, row_lse: Tensor, label: Tensor, pull: Tensor, factor: Tensor) -> Tensor:
            slope = (_scaled(chunk, settings) - row_lse).exp_()
            if torch.is_grad_enabled():
                slope = slope.clone()  # The gradient of exp needs its result as it is.
            if settings.lse_square_scale:
                slope.mul_(1 + 2 * settings.lse_square_scale * row_lse)
            if settings.smoothing:
                slope.sub_(settings.smoothing / ctx.all_classes)
            return slope.scatter_add_(1, label, pull).mul_(factor)

        if torch.is_grad_enabled():
            return slope_of(logits, *per_row).to(logits.dtype), None, None, None
        result = logits.data if settings.inplace_backward else torch.empty_like(logits)
        for into, *chunk in _chunks(result, logits, *per_row):
            into.copy_(slope_of(*chunk))
        return result, None, None, None
