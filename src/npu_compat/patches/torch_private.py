"""The private parts of torch and CPython that we call. Those that a patch replaces are named by that patch."""

from __future__ import annotations

import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch.utils import _pytree

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip

_C: Any = torch._C
_Subclass = TypeVar("_Subclass", bound=torch.Tensor)
_COMPOSITES = ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
_IMMUTABLE_TYPE = 1 << 8
_FLAGS_OFFSET = 21 * ctypes.sizeof(ctypes.c_void_p)  # Of tp_flags in a type object.

subclasses_as_plain_tensors = _C.DisableTorchFunctionSubclass
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# Each wrapper that stands for one of torch's builtins, with that builtin.
WRAPPED_BUILTINS: dict[Callable[..., Any], Callable[..., Any]] = {}


def original_attribute(cls: type, name: str) -> Any:
    attribute = vars(cls)[name]
    return getattr(attribute, "__wrapped__", attribute)


@contextmanager
def _writable(cls: type) -> Iterator[None]:
    flags = ctypes.c_ulong.from_address(id(cls) + _FLAGS_OFFSET)
    if flags.value != cls.__flags__:
        raise Skip(f"this Python lays out its types differently, so {cls.__name__} cannot be changed safely")
    immutable = flags.value & _IMMUTABLE_TYPE
    flags.value &= ~_IMMUTABLE_TYPE
    try:
        yield
    finally:
        flags.value |= immutable


def set_on_c_class(edits: Edits, cls: type, name: str, value: object) -> None:
    """Replace an attribute of a class written in C, which stays the same class."""

    def put(attribute: object) -> None:
        with _writable(cls):
            setattr(cls, name, attribute)

    original = vars(cls)[name]
    put(value)
    edits.on_undo(lambda: put(original))


def wrap_builtin(edits: Edits, module: ModuleType, name: str, wrapper_of: Callable[[Any], Callable[..., Any]]) -> None:
    """Wrap one of torch's C functions so that pickling, TorchScript and ``with torch.device()`` still know it."""
    from torch.jit import _builtins
    from torch.utils._device import _device_constructors

    _device_constructors()  # It remembers the functions that it first sees, and modes are handed the originals.
    original = getattr(module, name)
    operator = _builtins._find_builtin(original)
    edits.wrap(module, name, wrapper_of)
    wrapper = getattr(module, name)
    wrapper.__module__, wrapper.__name__, wrapper.__qualname__ = module.__name__, name, name
    edits.set_item(WRAPPED_BUILTINS, wrapper, original)
    if operator:
        edits.set_item(_builtins._get_builtin_table(), id(wrapper), operator)


def wrap_tensor_method(edits: Edits, name: str, wrapper_of: Callable[[Any], Callable[..., Any]]) -> None:
    """Wrap a method of Tensor so that pickling and lazy modules still know it."""
    original = getattr(torch.Tensor, name)
    edits.wrap(torch.Tensor, name, wrapper_of)
    wrapper = getattr(torch.Tensor, name)
    wrapper.__module__, wrapper.__qualname__ = "torch", f"Tensor.{name}"
    allowed = torch.nn.parameter.UninitializedTensorMixin._allowed_methods  # type: ignore[attr-defined]
    if original in allowed:
        allowed.append(wrapper)
        edits.on_undo(lambda: allowed.remove(wrapper))


def operators_with_a_device_keyword() -> set[str]:
    """Names of the ATen operators that take ``device=``."""
    return {
        schema.name.removeprefix("aten::")
        for name in {*vars(torch), *dir(torch.Tensor), *(f"fft_{name}" for name in vars(torch.fft))}
        for schema in _C._jit_get_schemas_for_operator(f"aten::{name}")
        if any(argument.kwarg_only and argument.name == "device" for argument in schema.arguments)
    }


def overloads(namespace: str, name: str) -> list[Any]:
    """The forms of an operator that the dispatcher knows, if this torch has it."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    forms = [] if packet is None else [getattr(packet, form) for form in packet.overloads()]
    return [form for form in forms if _C._dispatch_has_kernel(form.name())]


def written_arguments(operator: Any) -> list[int | str]:
    """Position or keyword of each argument that the operator writes to."""
    return [
        argument.name if argument.kwarg_only else position
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def intercept(
    edits: Edits,
    operator: Any,
    wanted: Callable[..., bool],
    compute: Callable[..., Any],
    above_autograd: bool = False,
) -> None:
    """Send the NPU calls of an operator for which `wanted(*args)` holds to `compute`, and the rest on as before.

    This reaches calls from C++ too, those of the backward pass among them.
    """
    keys = ["PrivateUse1", "AutogradPrivateUse1"] if above_autograd else ["PrivateUse1"]
    if hasattr(torch.library, "get_kernel"):
        routes = {key: torch.library.get_kernel(operator, key).call_boxed for key in keys}
    elif above_autograd:  # No key comes before these, so the rest takes torch's own formula.
        formula = functools.partial(operator._op_dk, _C.DispatchKey.CompositeImplicitAutograd)
        routes = dict.fromkeys(keys, lambda keyset, *args, **kwargs: formula(*args, **kwargs))
    else:  # A replaced kernel cannot be called, so stand at the last key before it, which is otherwise empty.
        later = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
        routes = {"BackendSelect": lambda keys, *args, **kwargs: operator.redispatch(keys & later, *args, **kwargs)}

    def kernel(as_before: Callable[..., Any], keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if wanted(*args) and keyset.has(_C.DispatchKey.PrivateUse1):
            return compute(*args, **kwargs)
        return as_before(keyset, *args, **kwargs)

    namespace, _, name = operator.name().partition("::")
    # Below torch.library, which refuses to stand on a kernel that Python registered, as the emulator's are.
    library = _C._dispatch_library("IMPL", namespace, "", __file__, 0)
    edits.on_undo(library.reset)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of the kernel that is replaced.
        for key, as_before in routes.items():
            library.impl(name, key, functools.partial(kernel, as_before), True)


def operators_without_an_npu_kernel() -> list[str]:
    """The ATen operators that torch_npu sends to the CPU."""
    serving = ("PrivateUse1", *(f"Composite{kind}" for kind in _COMPOSITES))
    return [
        name
        for name in _C._dispatch_get_registrations_for_dispatch_key("CPU")
        if name.startswith("aten::") and not any(_C._dispatch_has_kernel_for_dispatch_key(name, key) for key in serving)
    ]


def arguments_of(operator: str) -> list[Any]:
    """The schema's arguments of ``namespace::name`` or ``namespace::name.overload``."""
    name, _, overload = operator.partition(".")
    return list(_C._get_schema(name, overload).arguments)


def library_until_undone(edits: Edits, namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "IMPL")
    edits.on_undo(library._destroy)
    return library


def clear_default_device() -> None:
    torch.set_default_device(None)
    vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # In torch 2.8, get_default_device trips over the None left there.


def write_count(tensor: torch.Tensor) -> int | None:
    """Autograd's count of in-place changes. An inference tensor keeps none."""
    return None if tensor.is_inference() else tensor._version


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(_C._has_storage(tensor))


def as_subclass(cls: type[_Subclass], tensor: torch.Tensor) -> _Subclass:
    """Unlike the public method, it makes no view, which trips dynamo."""
    return torch.Tensor._make_subclass(cls, tensor)


def work_from_future(future: Any) -> Any:
    return _C._distributed_c10d._create_work_from_future(future)


def process_group(name: Any) -> Any:
    """The group that a functional collective names. Newer ones may be handed the group itself."""
    return _C._distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name
