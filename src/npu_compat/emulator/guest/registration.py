"""Decides which of torch_npu's operators get which kind of host kernel."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from . import (
    attention,
    capture,
    direct_calls,
    experts,
    fused,
    inference_attention,
    internals,
    jobs,
    kernels,
    queued_copies,
    randomness,
    sync_batch_norm,
)
from .kernels import Kernel

_CARD, _AUTOGRAD = "PrivateUse1", "AutogradPrivateUse1"

# Our models of torch_npu's own operators, by name, each table with the kind of kernel that runs it.
_MODELS: tuple[tuple[Callable[..., Kernel], Mapping[str, Kernel]], ...] = (
    (kernels.attention_kernel, attention.OPERATORS),
    (kernels.attention_kernel, inference_attention.OPERATORS),
    (kernels.fused_kernel, fused.OPERATORS),
    (kernels.fused_kernel, experts.OPERATORS),
    (kernels.fused_kernel, randomness.OPERATORS),
    (kernels.fused_kernel, sync_batch_norm.NPU_OPERATORS),
    (kernels.fused_kernel, dict.fromkeys(("npu_dtype_cast", "_npu_dtype_cast"), lambda x, dtype: x.to(dtype))),
)
# Allocation, views and operators that only call other operators stay torch_npu's own.
_KEPT = {
    "empty", "empty_strided", "empty_like", "empty_with_format", "view", "as_strided", "as_strided_", "unfold",
    "_reshape_alias", "view_as_real", "view_as_complex", "squeeze", "unsqueeze", "set_", "resize_", "resize_as_",
    "is_set_to", "record_stream", "is_pinned", "_pin_memory", "contiguous", "scaled_dot_product_attention",
    "_copy_from_and_resize", "_copy_from", "_to_copy", "to", "_pad_packed_sequence", "convolution",
    "new_empty_strided", "dropout",
}  # fmt: skip
# Likewise those of its npu_ operators that have one of these in their name. Some gradients are made of other
# operators; one that is not reaches the emulated CANN, which refuses it.
_KEPT_WORDS = ("format_cast", "dtype_cast", "change_data_ptr", "infer_output", "backward")
# torch_npu calls CANN for these from its autograd layer, or for their gradients, without passing the dispatcher.
DECOMPOSED = (
    "one_hot", "kl_div", "l1_loss", "slogdet", "fill_diagonal_", "affine_grid_generator_backward",
    "max.out", "min.out", "nanmean.out", "__ior__.Tensor", "__ior__.Scalar",
)  # fmt: skip
_HOST_AUTOGRAD = (
    "lstm.input", "lstm.data", "lstm_cell", "gru.input", "renorm", "repeat_interleave.self_Tensor",
    "binary_cross_entropy_with_logits",
)  # fmt: skip


def install() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are being replaced.
        for qualified in internals.operators_with_kernel(_CARD):
            if make := _maker(*qualified.split("::")):
                internals.register(qualified, _CARD, _on_first_call(qualified, make))
        for names, make in ((DECOMPOSED, kernels.decomposed_kernel), (_HOST_AUTOGRAD, kernels.host_autograd_kernel)):
            for name in names:
                internals.register(f"aten::{name}", _AUTOGRAD, _on_first_call(f"aten::{name}", make))
        second_derivatives = _on_first_call("aten::matmul_backward", kernels.matmul_backward_kernel)
        internals.register("aten::matmul_backward", _AUTOGRAD, second_derivatives)
        # The one sparse operator that calls CANN itself. The others are made of dense ones.
        internals.register("aten::_coalesce", f"Sparse{_CARD}", lambda x: x.cpu().coalesce().to(x.device))
    direct_calls.listen()
    capture.install()
    queued_copies.install()
    jobs.watch_process_groups()


def _maker(namespace: str, full_name: str) -> Callable[[internals.Operator], Kernel] | None:
    """What makes the operator's kernel, or None if torch_npu's own stays."""
    if namespace == "aten" and full_name.partition(".")[0] not in _KEPT:
        return kernels.copy_kernel if full_name == "copy_" else kernels.aten_kernel
    if namespace != "npu":
        return None
    for make, models in _MODELS:
        if full_name in models:
            return functools.partial(make, model=models[full_name])
    is_missing = full_name.startswith(("npu_", "_npu_")) and not any(word in full_name for word in _KEPT_WORDS)
    return kernels.missing_kernel if is_missing else None


def _on_first_call(qualified: str, make: Callable[[internals.Operator], Kernel]) -> Kernel:
    """A process uses few of the 1,500 operators, and looking them all up would slow its start."""
    kernel: Kernel | None = None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal kernel
        if kernel is None:
            kernel = make(internals.find_operator(qualified))
        return kernel(*args, **kwargs)

    return run
