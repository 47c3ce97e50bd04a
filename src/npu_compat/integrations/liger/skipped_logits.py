"""Liger's fused linear cross-entropy, for any model: in training, the loss is computed and the logits are not.

Liger replaces the forward of each model that it knows. Here the model's own forward runs, with an output projection
that hands `DeferredLogits` to the chunked loss.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from npu_compat.core import routes, signatures
from npu_compat.core.edits import Edits
from npu_compat.core.origins import is_defined_in, is_unpatched
from npu_compat.integrations.transformers.deferred_logits import DeferredLogits
from npu_compat.integrations.transformers.loss import takes_deferred_logits
from npu_compat.kernels import is_fusable
from npu_compat.kernels.precision import autocast_dtype, cast
from npu_compat.torch_internals.module_hooks import is_hooked

# A model that has asked holds here the name of the class whose forward skips its logits. A plain attribute survives
# copying, pickling and DataParallel's replicas, where a method bound to the model would go on using the first model.
_REQUEST = "_npu_compat_skips_logits_in"


def in_class(edits: Edits, cls: Any) -> None:
    edits.set(cls, _REQUEST, _wrap_forward(edits, cls))


def in_model(edits: Edits, model: nn.Module) -> None:
    if _REQUEST in vars(model):
        return
    earlier = vars(model).get("forward")  # accelerate puts its hooks and autocast here, round the class's old forward.
    if earlier is None:
        setattr(model, _REQUEST, _wrap_forward(edits, type(model)))
    else:
        setattr(model, _REQUEST, None)
        model.forward = functools.update_wrapper(functools.partial(_skipping, model, earlier), earlier)


def _wrap_forward(edits: Edits, cls: Any) -> str:
    """Returns the name by which a model asks that forward to skip its logits."""
    name, own = f"{cls.__module__}.{cls.__qualname__}", cls.forward

    @signatures.wraps(own)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass with a forward of its own may need the logits that it gets from this one.
        if getattr(self, _REQUEST, None) == name and _own_forward(self) is inspect.unwrap(own):
            return _skipping(self, functools.partial(own, self), *args, **kwargs)
        return own(self, *args, **kwargs)

    if getattr(own, _REQUEST, None) != name:
        setattr(forward, _REQUEST, name)
        edits.set(cls, "forward", forward)
    return name


def _own_forward(model: Any) -> Any:
    return inspect.unwrap(type(model).forward)


def _skipping(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    skip_logits, wants_accuracy = kwargs.pop("skip_logits", None), kwargs.pop("return_token_accuracy", False)
    if kwargs.pop("use_token_scaling", False):
        raise NotImplementedError("Liger's use_token_scaling needs Liger's own kernels, and so triton-ascend")
    parameters = _own_forward(model).__code__.co_varnames[1:]
    given = {name: args[place] for place, name in enumerate(parameters[: len(args)])} | kwargs
    labels, shift_labels = given.get("labels"), given.get("shift_labels")
    if labels is None and shift_labels is None:
        if skip_logits:
            raise ValueError("skip_logits=True needs labels or shift_labels")
        return forward(*args, **kwargs)
    if labels is None:  # Most models compute a loss only if they are given labels.
        kwargs["labels"] = shift_labels
    predictions: list[Tensor] | None = [] if wants_accuracy else None
    head = model.get_output_embeddings()
    is_wanted = (model.training if skip_logits is None else skip_logits) and not torch.compiler.is_compiling()
    if is_wanted and _can_defer(model, head):
        head.forward = functools.partial(_deferring, head, predictions, threading.get_ident())
        try:
            outputs = forward(*args, **kwargs)
        finally:
            vars(head).pop("forward", None)
    else:
        outputs = forward(*args, **kwargs)
    return _finished(outputs, labels, shift_labels, predictions)


def _can_defer(model: Any, head: Any) -> bool:
    is_linear = type(head) is nn.Linear and is_unpatched(nn.Linear, "forward", "torch")
    if not is_linear or is_hooked(head) or not is_unpatched(nn.functional, "linear", "torch"):
        why = "its output projection is sharded, quantised, adapted or hooked"
    elif head.weight.is_cpu:
        return False
    elif not is_defined_in(type(model).forward, "transformers", "torch"):
        why = "its forward is not transformers' own, and may need the logits"
    elif "loss_function" not in _own_forward(model).__code__.co_names or not takes_deferred_logits(model.loss_function):
        why = "it does not use the chunked causal loss"
    else:
        return True
    name = type(model).__name__
    routes.fallback("costly", f"logits of {name}", f"{name} holds all its logits, unlike under Liger, because {why}.")
    return False


def _deferring(head: nn.Linear, predictions: list[Tensor] | None, thread: int, hidden: Tensor) -> Any:
    """Another thread may be running the same model, and gets its logits."""
    dtype = autocast_dtype(hidden)
    takes = is_fusable(hidden) and is_fusable(head.weight) and (dtype or hidden.dtype == head.weight.dtype)
    if not takes or hidden.dim() < 2 or torch.compiler.is_compiling() or threading.get_ident() != thread:
        return nn.Linear.forward(head, hidden)
    dtype = dtype or hidden.dtype
    bias = None if head.bias is None else cast(head.bias, dtype)
    return DeferredLogits(cast(hidden, dtype), cast(head.weight, dtype), bias, predictions)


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
