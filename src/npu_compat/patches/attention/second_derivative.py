"""torch_npu's gradient operators for attention have no autograd kernel, so torch takes their derivative for zero."""

from __future__ import annotations

import functools
from typing import Any

import torch

from npu_compat.attention import first_order
from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, registry

_OPERATORS = ("npu_fusion_attention_grad", "npu_fusion_attention_grad_v2", "npu_fusion_attention_grad_v3")


def refuse(edits: Edits) -> None:
    for name in _OPERATORS:
        operator = dispatcher.find(f"npu::{name}")
        if operator is not None and not registry.has_kernel(operator, registry.AUTOGRAD):
            registry.add_kernel(edits, operator, registry.AUTOGRAD, functools.partial(_kernel, operator))


def _kernel(operator: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    with torch._C._AutoDispatchBelowAutograd():
        gradients = operator(*args, **kwargs)
    return first_order.guarded(gradients, args[:4])  # The query, key and value, and the output's gradient.
