"""Liger's fused linear cross-entropy, for any model: in training, the loss is computed and the logits are not.

Liger replaces the forward of each model that it knows. Here the model's own forward runs, with an output projection
that hands `DeferredLogits` to the chunked loss.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.integrations.transformers.deferred_logits import DeferredLogits
from npu_compat.kernels import is_fusable
from npu_compat.torch_internals.module_hooks import is_hooked

_MARK = "skips_logits"


def in_class(edits: Edits, cls: Any) -> None:
    if not hasattr(cls.forward, _MARK):
        edits.set(cls, "forward", _skipping(cls.forward, cls.forward))


def in_model(model: nn.Module) -> None:
    if hasattr(model.forward, _MARK):
        return
    own = type(model).forward
    earlier = vars(model).get("forward")  # accelerate puts its hooks and autocast here.
    inner = own if earlier is None else lambda _, *args, **kwargs: earlier(*args, **kwargs)
    model.forward = MethodType(_skipping(inner, own), model)


def _skipping(inner: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    parameters = list(inspect.signature(own).parameters)[1:]
    calls_loss_function = "loss_function" in inspect.unwrap(own).__code__.co_names

    @functools.wraps(own)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        skip_logits, wants_accuracy = kwargs.pop("skip_logits", None), kwargs.pop("return_token_accuracy", False)
        if kwargs.pop("use_token_scaling", False):
            raise NotImplementedError("Liger's use_token_scaling needs Liger's own kernels, and so triton-ascend")
        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        labels, shift_labels = given.get("labels"), given.get("shift_labels")
        if labels is None and shift_labels is None:
            if skip_logits:
                raise ValueError("skip_logits=True needs labels or shift_labels")
            return inner(model, *args, **kwargs)
        if labels is None:  # Most models compute a loss only if they are given labels.
            kwargs["labels"] = shift_labels
        predictions: list[Tensor] | None = [] if wants_accuracy else None
        head = model.get_output_embeddings()
        is_wanted = (model.training if skip_logits is None else skip_logits) and not torch.compiler.is_compiling()
        if is_wanted and _can_defer(model, head, calls_loss_function):
            head.forward = functools.partial(_deferring, head, predictions)
            try:
                outputs = inner(model, *args, **kwargs)
            finally:
                del head.forward
        else:
            outputs = inner(model, *args, **kwargs)
        return _finished(outputs, labels, shift_labels, predictions)

    setattr(forward, _MARK, True)
    return forward


def _can_defer(model: Any, head: Any, calls_loss_function: bool) -> bool:
    if type(head) is not nn.Linear or is_hooked(head):
        why = "its output projection is sharded, quantised, adapted or hooked"
    elif head.weight.is_cpu:
        return False
    elif not (calls_loss_function and hasattr(model.loss_function, "takes_deferred_logits")):
        why = "it does not use the chunked causal loss"
    else:
        return True
    name = type(model).__name__
    routes.fallback("costly", f"logits of {name}", f"{name} holds all its logits, unlike under Liger, because {why}.")
    return False


def _deferring(head: nn.Linear, predictions: list[Tensor] | None, hidden: Tensor) -> Any:
    if is_fusable(hidden) and is_fusable(head.weight) and hidden.dim() > 1:
        return DeferredLogits(hidden, head.weight, head.bias, predictions)
    return nn.Linear.forward(head, hidden)


def _finished(outputs: Any, labels: Any, shift_labels: Any, predictions: list[Tensor] | None) -> Any:
    """As from Liger: logits that were skipped are None, and `token_accuracy` is there if it was asked for."""

    def public(value: Any) -> Any:
        return value.computed if type(value) is DeferredLogits else value

    if isinstance(outputs, tuple):
        logits, outputs = outputs[1], tuple(map(public, outputs))
    else:
        logits = outputs["logits"]
        outputs = type(outputs)(**{name: public(value) for name, value in outputs.items()})
    if predictions is None:
        return outputs
    predicted = torch.cat(predictions) if predictions else logits.argmax(-1).flatten()
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels, (0, 1), value=-100)[..., 1:]
    wanted = shift_labels.flatten().to(predicted.device)
    accuracy = (predicted == wanted).sum() / (wanted != -100).sum().clamp(min=1)
    if isinstance(outputs, tuple):
        return (*outputs, accuracy)
    outputs.token_accuracy = accuracy
    return outputs
