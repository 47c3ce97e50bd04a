"""The private names of torch that the emulator uses. They are taken before the layer wraps anything."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch.utils import _pytree

_C: Any = torch._C
_KEYS = _C.DispatchKey

Operator = torch._ops.OpOverload
Device, Generator = _C.device, _C.Generator
empty = _C._VariableFunctions.empty
storage_at = _C._construct_storage_from_data_pointer
set_conj, set_neg = _C._set_conj, _C._set_neg
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
no_autocast, no_torch_function = _C._DisableAutocast, _C.DisableTorchFunction

_ABOVE_KERNELS = (_KEYS.AutogradFunctionality, _KEYS.AutogradOther, _KEYS.ADInplaceOrView, _KEYS.AutocastCPU)
kernels_only = functools.partial(
    _C._ExcludeDispatchKeyGuard, functools.reduce(operator.or_, map(_C.DispatchKeySet, _ABOVE_KERNELS))
)

_libraries: dict[str, torch.library.Library] = {}


def find_operator(qualified: str) -> Any:
    """The operator called ``namespace::name.overload``, or None."""
    namespace, _, full_name = qualified.partition("::")
    name, _, overload = full_name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)


def schema(op: Operator) -> Any:
    return op._schema


def entry_point(op: Operator) -> Callable[..., Any]:
    return op._op


def decomposition(op: Operator) -> Callable[..., Any]:
    return functools.partial(op._op_dk, _KEYS.CompositeImplicitAutograd)


def operators_with_kernel(key: str) -> list[str]:
    return _C._dispatch_get_registrations_for_dispatch_key(key)


def register(qualified: str, key: str, kernel: Callable[..., Any]) -> None:
    """Past Library.impl, whose records would forbid a second Python kernel where a real card allows one."""
    namespace, _, full_name = qualified.partition("::")
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    handle: Any = _libraries[namespace].m
    handle.impl(full_name, key, kernel, False)


def allows_internal_formats() -> bool:
    return bool(torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable")


def dispatches_in_python(tensor: torch.Tensor) -> bool:
    return _C._dispatch_keys(tensor).has(_KEYS.Python)
