"""The modes of torch that change what an operator call means. torch has only private names for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

from npu_compat.torch_internals import capture

_C: Any = torch._C
_is_in_functorch, _is_jit_tracing = _C._are_functorch_transforms_active, _C._is_tracing
_NOTHING = contextlib.nullcontext()

count_function_modes = _C._len_torch_function_stack


def is_transformed() -> bool:
    """Whether torch.func, forward-mode AD or jit.trace is at work. They need torch's own operators."""
    return _is_in_functorch() or _is_jit_tracing() or forward_ad._current_level >= 0


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Hides the operators in the block from dispatch modes. Saved-tensor hooks still apply."""
    return _python_dispatch._disable_current_modes() if _C._len_torch_dispatch_stack() else _NOTHING


def are_functions_intercepted() -> bool:
    """Whether a TorchFunctionMode may change what torch's functions do. A default device changes only factories."""
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide extra work from dispatch modes and saved-tensor hooks.

    Activation checkpointing uses both, and fails if its second run of the forward pass differs from the first.
    """
    has_hooks = _C._autograd._saved_tensors_hooks_is_enabled()
    keep_as_it_is = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with _python_dispatch._disable_current_modes(), keep_as_it_is if has_hooks else contextlib.nullcontext():
        yield


def graph_is_retained() -> bool:
    """Whether the backward pass that is running may be run again, so that its saved tensors must stay as they are."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def can_read_values(*tensors: torch.Tensor | None) -> bool:
    """Whether the host may read these tensors now. It may not while they are traced, transformed or captured."""
    if torch.compiler.is_compiling() or is_transformed() or capture.is_capturing():
        return False
    return not any(_is_wrapper(tensor) for tensor in tensors if tensor is not None)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Fake tensors, DTensors and torch.func's wrappers have no values of their own."""
    return bool(
        _C._functorch.is_functorch_wrapped_tensor(tensor) or _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)
    )
