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
from npu_compat.core.library_releases import predates
from npu_compat.core.origins import is_unpatched
from npu_compat.core.table import Lost, Skip
from npu_compat.integrations.transformers.deferred_logits import DeferredLogits
from npu_compat.kernels import DTYPES, PLAIN_TYPES, chunked_loss
from npu_compat.kernels.checked import Fusion, record_unfused
from npu_compat.kernels.precision import without_autocast
from npu_compat.torch_internals import modes

_NAME = "transformers.loss.loss_utils.ForCausalLMLoss"
_PARAMETERS = ["logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels", "kwargs"]
# Chunks cost about 70 launches, which buy nothing while the whole loss needs under 60 MB.
_FEWEST_LOGITS = 1 << 22
_CHECKED_ROWS = 16


def chunk(edits: Edits) -> None:
    from transformers.loss import loss_utils

    # Compat: transformers < 4.50. Its loss takes no shift_labels.
    if predates("transformers", (4, 50)):
        raise Skip("the causal loss is chunked from transformers 4.50")
    original = loss_utils.ForCausalLMLoss
    if not is_unpatched(loss_utils, "ForCausalLMLoss", "transformers"):
        raise Skip("another library has replaced ForCausalLMLoss")
    if list(inspect.signature(original).parameters) != _PARAMETERS:
        raise Lost("ForCausalLMLoss has other parameters")
    edits.wrap(loss_utils, "ForCausalLMLoss", functools.partial(_chunked, loss_utils))
    for name, function in list(loss_utils.LOSS_MAPPING.items()):
        if function is original:
            edits.set_item(loss_utils.LOSS_MAPPING, name, loss_utils.ForCausalLMLoss)


def takes_deferred_logits(loss_function: Any) -> bool:
    """Whether this is the chunked loss itself. A wrapper round it has its name and attributes, but not its globals."""
    return getattr(loss_function, "__globals__", None) is globals()


def _chunked(loss_utils: Any, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Other keywords are the model's inputs, which the loss ignores. One that it does take changes the formula.
    options = set(inspect.signature(loss_utils.fixed_cross_entropy).parameters) - {"source", "target", "kwargs"}

    def whole(logits: Tensor, labels: Tensor, ignore_index: int, divisor: Any) -> Tensor:
        return original(logits.contiguous(), None, logits.shape[-1], divisor, ignore_index, labels.contiguous())

    def whole_projected(hidden: Tensor, labels: Tensor, *rest: Any) -> Tensor:
        ignore_index, divisor, weight, bias, finish, _ = rest
        with without_autocast(hidden):
            return whole(finish(functional.linear(hidden, weight, bias)), labels, ignore_index, divisor)

    of_logits = Fusion(_NAME, "loss", _in_chunks, whole, _some_rows)
    of_hidden = Fusion(f"{_NAME} with its projection", "loss", _projected_in_chunks, whole_projected, _some_hidden_rows)

    def causal_loss(
        logits: Any,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        if type(logits) is DeferredLogits and logits.computed is not None:
            logits = logits.computed  # The model has used the logits, and may have written to them.
        targets = None
        if not torch.compiler.is_compiling() and _is_worth_chunking(logits, vocab_size):
            if not _has_own_formula(loss_utils) or not options.isdisjoint(kwargs):
                record_unfused(_NAME, "loss", "another library or a keyword has changed its formula")
            elif _is_count(num_items_in_batch):
                targets = _targets(logits, labels, shift_labels, ignore_index)
        rest = (targets, ignore_index, num_items_in_batch)
        if type(logits) is DeferredLogits:
            if targets is not None:
                projection = (logits.weight, logits.bias, logits.finish, logits.predictions)
                return of_hidden(logits.hidden.flatten(0, -2), *rest, *projection)
            logits = logits.tensor()
        elif targets is not None:
            return of_logits(logits.reshape(-1, vocab_size), *rest)
        return original(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)

    return causal_loss


def _is_worth_chunking(logits: Any, vocab_size: int) -> bool:
    if type(logits) is not DeferredLogits:
        is_plain = type(logits) in PLAIN_TYPES and logits.dtype in DTYPES and not (logits.is_cpu or logits.is_meta)
        if not (is_plain and logits.numel() >= _FEWEST_LOGITS):
            return False
    return bool(logits.shape[-1] == vocab_size)


def _is_count(divisor: Any) -> bool:
    if not isinstance(divisor, Tensor):
        return divisor is None or type(divisor) in (int, float)
    is_plain = type(divisor) is Tensor and divisor.dtype != torch.float64
    return is_plain and divisor.numel() == 1 and not divisor.requires_grad


def _has_own_formula(loss_utils: Any) -> bool:
    if modes.are_functions_intercepted():
        return False
    reduces_as_usual = is_unpatched(loss_utils, "fixed_cross_entropy", "transformers")
    return reduces_as_usual and is_unpatched(loss_utils.nn.functional, "cross_entropy", "torch")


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


def _some_hidden_rows(*args: Any) -> Sequence[Any]:
    """The last argument is the list for the predictions, to which the check must add nothing."""
    return *_some_rows(*args[:-1]), None


def _in_chunks(logits: Tensor, labels: Tensor, ignore_index: int, divisor: Any) -> Tensor:
    return chunked_loss.cross_entropy(logits, chunked_loss.targets_of(labels, ignore_index, divisor))


def _projected_in_chunks(
    hidden: Tensor,
    labels: Tensor,
    ignore_index: int,
    divisor: Any,
    weight: Tensor,
    bias: Tensor | None,
    finish: Callable[[Tensor], Tensor],
    predictions: list[Tensor] | None,
) -> Tensor:
    targets = chunked_loss.targets_of(labels, ignore_index, divisor)
    return chunked_loss.projected_cross_entropy(hidden, weight, bias, targets, finish, predictions)
