"""Decides which of torch_npu's operators get which kind of host kernel."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from . import attention, fused, inference_attention, internals, jobs, kernels, randomness
from .kernels import Kernel

_CARD, _AUTOGRAD = "PrivateUse1", "AutogradPrivateUse1"

# Allocation, views and operators that only call other operators stay torch_npu's own.
_KEPT = {
    "empty", "empty_strided", "empty_like", "empty_with_format", "view", "as_strided", "as_strided_", "unfold",
    "_reshape_alias", "view_as_real", "view_as_complex", "squeeze", "unsqueeze", "set_", "resize_", "resize_as_",
    "is_set_to", "record_stream", "is_pinned", "_pin_memory", "contiguous", "scaled_dot_product_attention",
    "_copy_from_and_resize", "_copy_from", "_to_copy", "to",
}  # fmt: skip
# Likewise those of its npu_ operators that have one of these in their name. Some gradients are made of other
# operators; one that is not reaches the emulated CANN, which refuses it.
_KEPT_WORDS = ("format_cast", "dtype_cast", "change_data_ptr", "infer_output", "backward")
# torch_npu calls CANN for these from its autograd layer, or for their gradients, without passing the dispatcher.
_DECOMPOSED = (
    "one_hot", "kl_div", "l1_loss", "slogdet", "fill_diagonal_", "affine_grid_generator_backward",
    "_pad_packed_sequence",
)  # fmt: skip
_HOST_AUTOGRAD = (
    "lstm.input", "lstm.data", "lstm_cell", "gru.input", "renorm", "repeat_interleave.self_Tensor",
    "binary_cross_entropy_with_logits",
)  # fmt: skip


def install() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are being replaced.
        for qualified in internals.operators_with_kernel(_CARD):
            namespace, _, full_name = qualified.partition("::")
            choose = {"aten": _aten_kernel, "npu": _npu_kernel}.get(namespace)
            if choose and (kernel := choose(qualified, full_name)):
                internals.register(qualified, _CARD, kernel)
        for names, make in ((_DECOMPOSED, internals.decomposition), (_HOST_AUTOGRAD, kernels.host_autograd_kernel)):
            for name in names:
                internals.register(f"aten::{name}", _AUTOGRAD, _on_first_call(f"aten::{name}", make))
    jobs.watch_process_groups()


def _aten_kernel(qualified: str, full_name: str) -> Kernel | None:
    if full_name.partition(".")[0] in _KEPT:
        return None
    return kernels.copy_kernel if full_name == "copy_" else _on_first_call(qualified, kernels.aten_kernel)


def _npu_kernel(qualified: str, full_name: str) -> Kernel | None:
    if full_name in ("npu_dtype_cast", "_npu_dtype_cast"):
        return kernels.cast_kernel
    if function := attention.OPERATORS.get(full_name) or inference_attention.OPERATORS.get(full_name):
        return _on_first_call(qualified, functools.partial(kernels.attention_kernel, function=function))
    if model := fused.OPERATORS.get(full_name) or randomness.OPERATORS.get(full_name):
        return _on_first_call(qualified, functools.partial(kernels.fused_kernel, function=model))
    if full_name.startswith(("npu_", "_npu_")) and not any(word in full_name for word in _KEPT_WORDS):
        return kernels.missing_kernel(full_name)
    return None


def _on_first_call(qualified: str, make: Callable[[internals.Operator], Kernel]) -> Kernel:
    """A process uses few of the 1,500 operators, and looking them all up would slow its start."""
    kernel: Kernel | None = None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal kernel
        if kernel is None:
            kernel = make(internals.find_operator(qualified))
        return kernel(*args, **kwargs)

    return run
