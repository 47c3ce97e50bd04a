"""The private parts of torch's dispatcher that we use, to inspect operators and to stand in front of their kernels."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from npu_compat.core.edits import Edits

_C: Any = torch._C
_NPU, _AUTOGRAD = "PrivateUse1", "AutogradPrivateUse1"
_NPU_KEY, _META_KEY = _C.DispatchKey.PrivateUse1, _C.DispatchKey.Meta
_NUMBERS = (int, float, complex, bool)
_CAN_CALL_A_REPLACED_KERNEL = hasattr(torch.library, "get_kernel")
# torch_npu has autograd kernels for these, but they and their gradients only call other operators.
_PASS_THE_DISPATCHER = ("matmul", "gather")
# torch has nothing that runs on a card to put in place of torch_npu's autograd kernels for these.
_WITHOUT_A_FORMULA = ("matmul_backward", "lstm", "gru")

_standing: dict[tuple[Any, str], Callable[..., Any]] = {}  # Our kernels, by operator and dispatch key.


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


def has_kernel(operator: Any, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))


def names_with_a_kernel(namespace: str, key: str) -> list[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.partition("::")[2] for name in names if name.startswith(f"{namespace}::")]


def generic_form(operator: Any) -> Any:
    """Stands for the operator, but runs the kernel that torch has for any device."""
    kind = "Implicit" if has_kernel(operator, "CompositeImplicitAutograd") else "Explicit"
    form = functools.partial(operator._op_dk, getattr(_C.DispatchKey, f"Composite{kind}Autograd"))
    form._schema = operator._schema  # type: ignore[attr-defined]
    return form


def is_guarded_above_autograd(operator: Any) -> bool:
    """Whether torch_npu calls CANN from its own autograd kernel of this operator, or from that kernel's gradient."""
    name = operator.name().partition("::")[2]
    if name in _PASS_THE_DISPATCHER or operator.namespace != "aten":
        return False
    if name.startswith(_WITHOUT_A_FORMULA):
        return _CAN_CALL_A_REPLACED_KERNEL
    return has_kernel(operator, _AUTOGRAD) or name == "to.dtype"


def wrap_kernel(edits: Edits, operator: Any, handler: Callable[..., Any], above_autograd: bool = False) -> None:
    """Send the NPU calls of an operator to ``handler(proceed, *args, **kwargs)``. `proceed` is the former kernel.

    This reaches calls from C++ too, those of the backward pass among them.
    """
    namespace, _, name = operator.name().partition("::")
    parameters = operator._schema.arguments
    tensor_places = [place for place, parameter in enumerate(parameters) if str(parameter.type) == "Tensor"]

    def kernel(former: Callable[..., Any], keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(keyset) is not _C.DispatchKeySet:
            return _without_the_former_kernel(operator, keyset, *args, **kwargs)
        for place in tensor_places:
            if place < len(args) and type(args[place]) in _NUMBERS:
                args = tuple(with_tensors(operator, args))
        if keyset.has(_NPU_KEY) and not keyset.has(_META_KEY):  # A fake tensor's kernel runs with both keys.
            return handler(functools.partial(former, keyset), *args, **kwargs)
        return former(keyset, *args, **kwargs)

    # Below torch.library, which refuses to stand on a kernel that Python registered, as the emulator's are.
    library = _C._dispatch_library("IMPL", namespace, "", __file__, 0)
    edits.on_undo(library.reset)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is replaced.
        for key, former in _former_kernels(operator, above_autograd).items():
            ours = functools.partial(kernel, _standing.get((operator, key), former))
            edits.set_item(_standing, (operator, key), ours)
            library.impl(name, key, ours, True)


def _without_the_former_kernel(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under a dispatch mode, torch hands the call of a replaced Python kernel, as the emulator's are, back to ours."""
    for alias in ("CompositeImplicitAutograd", "Autograd"):
        if has_kernel(operator, alias):
            return operator._op_dk(getattr(_C.DispatchKey, alias), *args, **kwargs)
    with _C._AutoDispatchBelowAutograd():
        return operator(*args, **kwargs)


def _former_kernels(operator: Any, above_autograd: bool) -> dict[str, Callable[..., Any]]:
    """The keys to stand at, each with what a call does there without us."""
    keys = [_NPU, _AUTOGRAD] if above_autograd else [_NPU]
    if _CAN_CALL_A_REPLACED_KERNEL:
        return {key: torch.library.get_kernel(operator, key).call_boxed for key in keys}

    def torchs_own(*aliases: str) -> Callable[..., Any]:
        key = getattr(_C.DispatchKey, next(alias for alias in aliases if has_kernel(operator, alias)))
        return lambda keyset, *args, **kwargs: operator._op_dk(key, *args, **kwargs)

    # Before torch 2.9 a replaced kernel is out of reach, so we stand at BackendSelect, the last key before it, which is
    # empty except for factories. No key comes before autograd or that one, so there torch's own formula takes over.
    later = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    if above_autograd and has_kernel(operator, "CompositeImplicitAutograd"):
        return dict.fromkeys(keys, torchs_own("CompositeImplicitAutograd"))
    if (operator, "BackendSelect") not in _standing and has_kernel(operator, "BackendSelect"):
        generic = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
        return {_NPU: torchs_own(*generic)} if any(has_kernel(operator, alias) for alias in generic) else {}
    below = {"BackendSelect": lambda keyset, *args, **kwargs: operator.redispatch(keyset & later, *args, **kwargs)}
    return {**below, _AUTOGRAD: torchs_own("Autograd")} if above_autograd else below


def intercept(
    edits: Edits,
    operator: Any,
    wanted: Callable[..., bool],
    compute: Callable[..., Any],
    above_autograd: bool = False,
) -> None:
    """Send the NPU calls of an operator for which `wanted(*args)` holds to `compute`, and the rest on as before."""

    def handler(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (compute if wanted(*args) else proceed)(*args, **kwargs)

    wrap_kernel(edits, operator, handler, above_autograd)


def replace(edits: Edits, operator: Any, compute: Callable[..., Any], above_autograd: bool = False) -> None:
    """Send all NPU calls of an operator to `compute`."""
    intercept(edits, operator, lambda *args: True, compute, above_autograd)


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
