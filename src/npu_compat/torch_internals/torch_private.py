"""The private parts of torch that we call. Those that a patch replaces are named by that patch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.utils._device
from torch.utils import _pytree

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import cpython

_C: Any = torch._C
_Subclass = TypeVar("_Subclass", bound=torch.Tensor)

subclasses_as_plain_tensors = _C.DisableTorchFunctionSubclass
no_torch_function, in_function_mode = _C.DisableTorchFunction, _C._is_torch_function_mode_enabled
no_autocast = _C._DisableAutocast
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# Each wrapper that stands for one of torch's builtins, with that builtin.
WRAPPED_BUILTINS: dict[Callable[..., Any], Callable[..., Any]] = {}
# Each wrapper that stands for a method of Tensor, with that method.
WRAPPED_METHODS: dict[Callable[..., Any], Callable[..., Any]] = {}


def original_attribute(cls: type, name: str) -> Any:
    attribute = vars(cls)[name]
    return getattr(attribute, "__wrapped__", attribute)


def set_on_c_class(edits: Edits, cls: type, name: str, value: object) -> None:
    """Set an attribute of a class written in C, which stays the same class."""

    def put(attribute: object) -> None:
        with cpython.writable(cls):
            delattr(cls, name) if attribute is None else setattr(cls, name, attribute)

    original = vars(cls).get(name)
    put(value)
    edits.on_undo(lambda: put(original))


def wrap_builtin(edits: Edits, module: ModuleType, name: str, wrapper_of: Callable[[Any], Callable[..., Any]]) -> None:
    """Wrap one of torch's C functions in a builtin that TorchScript and ``with torch.device()`` know as well."""
    from torch.jit import _builtins

    # torch caches this set at its first call, and it must hold the unwrapped functions.
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/_device.py#L13
    torch.utils._device._device_constructors()
    original = getattr(module, name)
    operator = _builtins._find_builtin(original)
    wrapper = cpython.as_builtin(wrapper_of(original), module.__name__, name, original.__doc__)
    edits.set(module, name, wrapper)
    edits.set_item(WRAPPED_BUILTINS, wrapper, original)
    if operator:
        edits.set_item(_builtins._get_builtin_table(), id(wrapper), operator)


def wrap_tensor_method(edits: Edits, name: str, wrapper_of: Callable[[Any], Callable[..., Any]]) -> None:
    """Wrap a method of Tensor so that pickling and lazy modules still know it."""
    original = getattr(torch.Tensor, name)
    edits.wrap(torch.Tensor, name, wrapper_of)
    wrapper = getattr(torch.Tensor, name)
    wrapper.__module__, wrapper.__qualname__ = "torch", f"Tensor.{name}"
    edits.set_item(WRAPPED_METHODS, wrapper, original)
    allowed = torch.nn.parameter.UninitializedTensorMixin._allowed_methods  # type: ignore[attr-defined]
    if original in allowed:
        allowed.append(wrapper)
        edits.on_undo(lambda: allowed.remove(wrapper))


def default_device_type() -> str:
    """That of `set_default_device` or ``with device:``. torch's own getter may start a card, or miss the second."""
    device = torch.utils._device.CURRENT_DEVICE
    return "cpu" if device is None else device.type


def clear_default_device() -> None:
    torch.set_default_device(None)
    vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # Compat: torch < 2.10. get_default_device trips over the None there.


def write_count(tensor: torch.Tensor) -> int | None:
    """Autograd's count of in-place changes. An inference tensor keeps none."""
    return None if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose version counter a view shares."""
    return tensor if tensor._base is None else tensor._base


def has_other_aliases(tensor: torch.Tensor) -> bool:
    """Whether the storage has a user other than the tensor's base and its views, such as a Parameter made from it.

    Each view holds the base once, and so does its Python object. The storage's Python object is one more user.
    """
    base: Any = view_base(tensor)
    return bool(storage_users(tensor) - 1 > base._use_count())


def storage_users(tensor: torch.Tensor) -> int:
    """How many objects use the tensor's memory. A view's base is one, and the storage's Python object is another."""
    # Compat: torch < 2.8. Its CPU build lacks the function, and torch_npu has it instead.
    use_count = vars(_C).get("_storage_Use_Count") or sys.modules["torch_npu"]._C._storage_Use_Count
    storage = tensor.untyped_storage()  # An older torch counts this object only while something refers to it.
    return int(use_count(storage._cdata))


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(_C._has_storage(tensor))


def as_subclass(cls: type[_Subclass], tensor: torch.Tensor) -> _Subclass:
    """Like Tensor.as_subclass, but the result is not a view, since dynamo fails on such a view."""
    return torch.Tensor._make_subclass(cls, tensor)


def work_from_future(future: Any) -> Any:
    return _C._distributed_c10d._create_work_from_future(future)


def process_group(name: Any) -> Any:
    """The group that a functional collective names. In torch 2.13 it may be handed the group itself."""
    return _C._distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name


def backend_device_types(group: Any) -> set[str]:
    """The device types for which a process group has a backend. Here "cuda" and "npu" stay distinct."""
    return {original_attribute(torch.device, "__str__")(device) for device in group._device_types}
