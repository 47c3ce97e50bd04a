"""transformers' causal loss, in chunks. Its own code holds 14 bytes for each logit."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.core.edits import Edits
from npu_compat.core.table import Lost
from npu_compat.integrations.transformers.deferred_logits import DeferredLogits
from npu_compat.kernels import DTYPES, PLAIN_TYPES, chunked_loss
from npu_compat.kernels.checked import Fusion, record_unfused
from npu_compat.kernels.precision import autocast_dtype, cast

_NAME = "transformers.loss.loss_utils.ForCausalLMLoss"
_PARAMETERS = ["logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels", "kwargs"]
# Chunks cost about 70 launches, which buy nothing while the whole loss needs under 60 MB.
_FEWEST_LOGITS = 1 << 22
_CHECKED_ROWS = 16


def chunk(edits: Edits) -> None:
    from transformers.loss import loss_utils

    original = loss_utils.ForCausalLMLoss
    if list(inspect.signature(original).parameters) != _PARAMETERS:
        raise Lost("ForCausalLMLoss has other parameters")
    edits.wrap(loss_utils, "ForCausalLMLoss", functools.partial(_chunked, loss_utils))
    loss_utils.ForCausalLMLoss.takes_deferred_logits = True
    for name, function in list(loss_utils.LOSS_MAPPING.items()):
        if function is original:
            edits.set_item(loss_utils.LOSS_MAPPING, name, loss_utils.ForCausalLMLoss)


def _chunked(loss_utils: Any, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    reduce = loss_utils.fixed_cross_entropy
    # Other keywords are the model's inputs, which the loss ignores. One that it does take changes the formula.
    options = set(inspect.signature(reduce).parameters) - {"source", "target", "kwargs"}

    def whole(logits: Tensor, labels: Tensor, ignore_index: int, divisor: Any) -> Tensor:
        return original(logits.contiguous(), None, logits.shape[-1], divisor, ignore_index, labels.contiguous())

    def whole_projected(hidden: Tensor, labels: Tensor, *rest: Any) -> Tensor:
        ignore_index, divisor, weight, bias, logits = rest
        return whole(logits.finish(functional.linear(hidden, weight, bias)), labels, ignore_index, divisor)

    of_logits = Fusion(_NAME, "loss", _in_chunks, whole, _some_rows)
    of_hidden = Fusion(f"{_NAME} with its projection", "loss", _projected_in_chunks, whole_projected, _some_rows)

    def causal_loss(
        logits: Any,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        deferred = logits if type(logits) is DeferredLogits else None
        if (
            not torch.compiler.is_compiling()
            and _is_worth_chunking(logits, vocab_size)
            and _is_count(num_items_in_batch)
        ):
            is_unchanged = loss_utils.fixed_cross_entropy is reduce and _is_torchs(functional.cross_entropy)
            if not is_unchanged or not options.isdisjoint(kwargs):
                record_unfused(_NAME, "loss", "another library or a keyword has changed its formula")
            elif (targets := _targets(logits, labels, shift_labels, ignore_index)) is not None:
                rest = (targets, ignore_index, num_items_in_batch)
                if deferred is None:
                    return of_logits(logits.reshape(-1, vocab_size), *rest)
                # The first-call check takes its tolerance from the dtypes that it sees.
                hidden = cast(deferred.hidden, autocast_dtype(deferred.hidden) or deferred.hidden.dtype)
                return of_hidden(hidden.flatten(0, -2), *rest, deferred.weight, deferred.bias, deferred)
        logits = logits if deferred is None else deferred.tensor()
        return original(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)

    return causal_loss


def _is_worth_chunking(logits: Any, vocab_size: int) -> bool:
    if type(logits) is not DeferredLogits:
        is_plain = type(logits) in PLAIN_TYPES and logits.dtype in DTYPES and not (logits.is_cpu or logits.is_meta)
        if not (is_plain and logits.numel() >= _FEWEST_LOGITS):
            return False
    return bool(logits.shape[-1] == vocab_size)


def _is_count(divisor: Any) -> bool:
    return not isinstance(divisor, Tensor) or (divisor.numel() == 1 and not divisor.requires_grad)


def _is_torchs(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.")


def _targets(logits: Any, labels: Any, shift_labels: Any, ignore_index: int) -> Tensor | None:
    """One label for each row, or None for labels that the original must judge."""
    given = labels if shift_labels is None else shift_labels
    if type(given) is not Tensor or given.dtype != torch.int64 or not 0 < given.numel() == logits.shape[:-1].numel():
        return None
    if shift_labels is None:
        given = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    return given.reshape(-1).to(logits.device)


def _some_rows(rows: Tensor, labels: Tensor, *rest: Any) -> Sequence[Any]:
    """They are spread out, since the first rows are often a prompt whose labels are ignored."""
    step = -(-len(rows) // _CHECKED_ROWS)
    return rows[::step], labels[::step], *rest


def _in_chunks(logits: Tensor, labels: Tensor, ignore_index: int, divisor: Any) -> Tensor:
    return chunked_loss.cross_entropy(logits, chunked_loss.targets_of(labels, ignore_index, divisor))


def _projected_in_chunks(
    hidden: Tensor,
    labels: Tensor,
    ignore_index: int,
    divisor: Any,
    weight: Tensor,
    bias: Tensor | None,
    logits: DeferredLogits,
) -> Tensor:
    targets = chunked_loss.targets_of(labels, ignore_index, divisor)
    if logits.predictions is not None:
        logits.predictions.clear()  # The first-call check has been here with a few rows.
    return chunked_loss.projected_cross_entropy(hidden, weight, bias, targets, logits.finish, logits.predictions)
