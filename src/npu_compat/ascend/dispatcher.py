"""The private parts of torch's dispatcher that we use, to inspect operators and to stand in front of their kernels."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits

_C: Any = torch._C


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


def operators_with_a_kernel(namespace: str, key: str) -> list[Any]:
    """The operators of a library that have a kernel registered for this very dispatch key."""
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    ours = {name.partition("::")[2].partition(".")[0] for name in names if name.startswith(f"{namespace}::")}
    return [form for name in sorted(ours) for form in overloads(namespace, name) if form.name() in names]


def arguments_of(operator: str) -> list[Any]:
    """The schema's arguments of ``namespace::name`` or ``namespace::name.overload``."""
    name, _, overload = operator.partition(".")
    return list(_C._get_schema(name, overload).arguments)


def library_until_undone(edits: Edits, namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "IMPL")
    edits.on_undo(library._destroy)
    return library
