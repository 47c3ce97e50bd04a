"""Gives torchvision's compiled operators (nms, roi_align, deform_conv2d and the like) CUDA's dtypes on the NPU.

They have no NPU kernels, so they run on the CPU. The CPU's nms rejects half precision, and torchvision registers its
autocast rules for CUDA but not for the NPU, so a detector would fail under mixed precision.
"""

import functools
from typing import Any

import torch

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.torch_internals import dispatcher, registry
from npu_compat.torch_internals.torch_private import tree_map_only

_HALVES = (torch.float16, torch.bfloat16)


def _upcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


def _in_dtype(results: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, results)


def _under_autocast(operator: Any, *args: Any) -> Any:
    """torchvision's rule for CUDA (csrc/ops/autocast): compute in float32, and return the first argument's dtype."""
    with torch.autocast("npu", enabled=False):
        return _in_dtype(operator(*tree_map_only(torch.Tensor, _upcast, args)), args[0].dtype)


def _on_the_cpu(operator: Any, *args: Any) -> Any:
    routes.fallback("cpu", operator.name(), f"the NPU has no kernel for {operator.name()}, so it runs on the CPU.")
    results = operator(*tree_map_only(torch.Tensor, lambda each: _upcast(each.cpu()), args))
    return tree_map_only(torch.Tensor, lambda each: each.to(args[0].device), _in_dtype(results, args[0].dtype))


def register(edits: Edits) -> None:
    if not dispatcher.names_with_a_kernel("torchvision", "CPU"):
        raise Skip("this torchvision could not load its compiled operators")
    for model, key, kernel in (
        ("CPU", registry.NPU, _on_the_cpu),
        ("AutocastCUDA", registry.AUTOCAST, _under_autocast),
    ):
        for name in dispatcher.names_with_a_kernel("torchvision", model):
            operator = dispatcher.find(f"torchvision::{name}")
            if not registry.has_kernel(operator, key):  # A plugin's kernels for the NPU are kept.
                registry.add_kernel(edits, operator, key, functools.partial(kernel, operator))
