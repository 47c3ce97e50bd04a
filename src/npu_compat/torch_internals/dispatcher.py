"""The private parts of torch's dispatcher that we use, to inspect operators."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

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


def find(name: str) -> Any:
    """The operator ``[namespace::]name[.overload]``, or None if this torch lacks it. ATen is the default."""
    namespace, _, rest = name.rpartition("::")
    packet, _, overload = rest.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace or "aten"), packet, None), overload or "default", None)
    return operator if operator is not None and _C._dispatch_has_kernel(operator.name()) else None


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def out_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments if argument.is_out]


def returns_an_argument(operator: Any) -> bool:
    """Whether the operator is an in-place or ``out=`` form that returns what it wrote to."""
    return any(result.alias_info and result.alias_info.is_write for result in operator._schema.returns)


def is_view(name: str) -> bool:
    operator = find(name)
    return operator is not None and (operator.is_view or torch.Tag.inplace_view in operator.tags)


def name_of(operator: Any) -> str:
    """The full name of an operator, which may be given by that name. Looking up the object is slow."""
    return operator if isinstance(operator, str) else str(operator.name())


def has_kernel(operator: Any, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name_of(operator), key))


def names_with_a_kernel(namespace: str, key: str) -> list[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.partition("::")[2] for name in names if name.startswith(f"{namespace}::")]


def generic_form(operator: Any) -> Any:
    """Stands for the operator, but runs the kernel that torch has for any device."""
    kind = "Implicit" if has_kernel(operator, "CompositeImplicitAutograd") else "Explicit"
    form = functools.partial(operator._op_dk, getattr(_C.DispatchKey, f"Composite{kind}Autograd"))
    form._schema = operator._schema  # type: ignore[attr-defined]
    return form


def tensor_places(operator: Any) -> list[int]:
    """The positions of the arguments that must be tensors."""
    return [place for place, argument in enumerate(operator._schema.arguments) if str(argument.type) == "Tensor"]


def with_tensors(operator: Any, args: tuple[Any, ...]) -> Iterator[Any]:
    """In copysign(x, -1.0) the number reaches a Python kernel as it is, but the next kernel wants a tensor."""
    beside = next((value for value in args if isinstance(value, torch.Tensor)), None)
    for value, parameter in zip(args, operator._schema.arguments, strict=False):
        is_number = isinstance(value, int | float | complex) and str(parameter.type) == "Tensor"
        yield _as_tensor(value, beside) if is_number else value


def _as_tensor(number: complex, beside: torch.Tensor | None) -> torch.Tensor:
    """A tensor that leads to the same result dtype as the number does, with as many of its digits as that allows."""
    widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
    exact = torch.tensor(number, dtype=widest, device="cpu")
    if beside is None:  # TorchScript passes two sizes so.
        return exact
    dtype = torch.result_type(beside, number)
    return exact if torch.result_type(beside, exact) == dtype else exact.to(dtype)
