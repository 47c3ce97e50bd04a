"""Gives the NPU kernels for ATen's flash, efficient and cuDNN attention operators, which torch has only for CUDA.

``varlen_attn``, context parallelism and ring attention in other libraries call them for their log-sum-exp.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, registry

_OPERATORS = (
    "_flash_attention_forward",
    "_flash_attention_forward_no_dropout_inplace",
    "_flash_attention_backward",
    "_efficient_attention_forward",
    "_efficient_attention_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
)
_KEYS: Any = torch._C.DispatchKey


def apply(edits: Edits) -> None:
    for name in _OPERATORS:
        operator = dispatcher.find(name)
        if operator is not None and not registry.has_kernel(operator, registry.NPU):
            registry.add_kernel(edits, operator, registry.NPU, functools.partial(_run, name.removeprefix("_")))


def _run(name: str, *args: Any, **kwargs: Any) -> Any:
    kernel = getattr(importlib.import_module("npu_compat.patches.attention.aten_kernels"), name)
    with as_python_code():
        return kernel(*args, **kwargs)


@contextlib.contextmanager
def as_python_code() -> Iterator[None]:
    """The dispatcher switches autograd off for a kernel, but a backward kernel may have to record a forward pass."""
    with (
        torch.no_grad(),
        torch._C._SetExcludeDispatchKeyGuard(_KEYS.AutogradFunctionality, torch.is_inference_mode_enabled()),
        torch._C._SetExcludeDispatchKeyGuard(_KEYS.ADInplaceOrView, False),
        torch._C._SetExcludeDispatchKeyGuard(_KEYS.AutocastPrivateUse1, True),
    ):
        yield
