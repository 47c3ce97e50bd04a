"""What traced code holds in place of tensors and other objects. A proxy can record, and can change nothing."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from npu_compat.fusion import allowed
from npu_compat.fusion.allowed import Refusal
from npu_compat.fusion.graph import Node

Tracer = Any
"""A `tracer.Tracer`. That module imports this one."""
UNKNOWN: Any = object()
"""The example of a tensor in a trace that runs no operator."""


def _refusing(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Refusal(reason)

    return refuse


class ValueProxy:
    """A tensor, a device, or an integer that may differ in the next call, such as a length."""

    # Traced code may name no attribute that starts with two underscores, so it cannot reach these.
    __slots__ = ("__example__", "__node__", "__tracer__")
    __example__: Any
    __node__: Node
    __tracer__: Tracer

    def __init__(self, tracer: Tracer, node: Node, example: Any) -> None:
        for name, value in zip(self.__slots__, (example, node, tracer), strict=True):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        tracer, node, example = self.__tracer__, self.__node__, self.__example__
        if name in allowed.OPERATORS and (example is UNKNOWN or isinstance(example, Tensor)):
            return lambda *args, **kwargs: tracer.record_method(name, (self, *args), kwargs)
        if node.shape is None or node.dtype is None:
            raise Refusal(f"it uses `{name}`")
        if name == "dtype":
            return node.dtype
        if name == "ndim":
            return len(node.shape)
        if name == "dim":
            return lambda: self.ndim
        if name == "shape":
            return tuple(_size(self, dim) for dim in range(len(node.shape)))
        if name == "size":
            return lambda dim=None: self.shape if dim is None else _size(self, dim)
        if name == "device":
            # The guards keep all tensors on one card. Asking an input keeps alive no value that a fusion replaces.
            return tracer.record("device", getattr, (tracer.first_on_card() if node.is_on_card else self, name), {})
        if name in ("T", "real", "imag"):
            return tracer.record(name, getattr, (self, name), {})
        if name == "tolist" and node.dtype in (torch.int64, torch.int32):
            return lambda: tracer.record_method(name, (self,), {})
        raise Refusal(f"it uses `{name}`")

    def __getitem__(self, index: Any) -> Any:
        return self.__tracer__.record_operator("getitem", operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.__tracer__.fill(self, index, value)

    def __neg__(self) -> Any:
        return self.__tracer__.record_operator("neg", operator.neg, self)

    def __index__(self) -> Any:
        return fixed(self)

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        return float(fixed(self))

    __int__ = __index__
    __len__ = __hash__ = __contains__ = __iter__ = _refusing("it uses a tensor as a collection")  # type: ignore[assignment]
    __setattr__ = _refusing("it changes a tensor in place")
    __format__ = __repr__ = _refusing("it formats a tensor or a size")  # type: ignore[assignment]


def fixed(proxy: ValueProxy) -> Any:
    """The integer or truth value itself. The trace then holds only for that value."""
    if type(proxy.__example__) not in (int, bool):
        raise Refusal("it branches on a value in a tensor")
    proxy.__tracer__.graph.require(proxy.__node__, f"{{}} == {proxy.__example__}")
    return proxy.__example__


def _uncast(proxy: ValueProxy) -> ValueProxy:
    """Asking the source for a size does not keep alive a cast that a fusion replaces."""
    return ValueProxy(proxy.__tracer__, proxy.__node__.uncast, proxy.__example__)


def _size(proxy: ValueProxy, dim: int) -> Any:
    """The last size is a plain number, and a guard. The others stay open, so one trace serves every length."""
    shape = proxy.__node__.shape
    assert shape is not None
    dim = range(len(shape))[dim]
    if dim == len(shape) - 1:
        proxy.__tracer__.graph.fix_width(proxy.__node__)
        return shape[-1]
    return proxy.__tracer__.record_method("size", (_uncast(proxy), dim), {})


def _add_arithmetic(name: str) -> None:
    function = getattr(operator, name)

    def in_place(self: ValueProxy, other: Any) -> Any:
        if type(self.__example__) is not int:
            raise Refusal("it changes a tensor in place")
        return function(self, other)

    setattr(ValueProxy, f"__{name}__", lambda self, other: self.__tracer__.record_operator(name, function, self, other))
    setattr(ValueProxy, f"__r{name}__", lambda self, left: self.__tracer__.record_operator(name, function, left, self))
    setattr(ValueProxy, f"__i{name}__", in_place)


def _add_comparison(name: str) -> None:
    def compare(self: ValueProxy, other: Any) -> Any:
        examples = [each.__example__ for each in (self, other) if type(each) is ValueProxy]
        if not all(type(each) in (int, torch.device) for each in examples):
            raise Refusal("it branches on a value in a tensor")
        return fixed(self.__tracer__.record(name, getattr(operator, name), (self, other), {}))

    setattr(ValueProxy, f"__{name}__", compare)


for _name in ("add", "sub", "mul", "truediv", "pow", "floordiv", "mod", "matmul"):
    _add_arithmetic(_name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _add_comparison(_name)


class ObjectProxy:
    """Any other object, such as a module, a configuration or ``torch``. Each attribute that is read becomes a guard."""

    __slots__ = ("_parts",)

    def __init__(self, tracer: Tracer, variable: str, real: Any) -> None:
        object.__setattr__(self, "_parts", (tracer, variable, real))

    def __getattribute__(self, name: str) -> Any:
        return parts_of(self)[0].attribute(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return parts_of(self)[0].call(self, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return parts_of(self)[0].item(self, key)

    __bool__ = __len__ = __hash__ = __eq__ = __ne__ = __iter__ = __contains__ = _refusing(  # type: ignore[assignment]
        "it uses an object in a way that cannot be guarded"
    )
    __format__ = __repr__ = _refusing("it formats an object")  # type: ignore[assignment]
    __setattr__ = __delattr__ = __setitem__ = _refusing("it sets an attribute or an item")


def parts_of(proxy: ObjectProxy) -> tuple[Tracer, str, Any]:
    """Its tracer, the variable that holds the real object in the guards, and that object."""
    return object.__getattribute__(proxy, "_parts")


def _isinstance(value: Any, classes: Any) -> bool:
    """Types are guarded, so the answer holds for every call that passes the guards."""
    listed = classes if type(classes) is tuple else (classes,)
    classes = tuple(parts_of(each)[2] if type(each) is ObjectProxy else each for each in listed)
    # A metaclass may answer by other means, and a shape is a plain tuple here.
    if torch.Size in classes or any(type(each).__instancecheck__ is not type.__instancecheck__ for each in classes):
        raise Refusal("it asks for a type that a trace cannot tell")
    if type(value) is ObjectProxy:
        return issubclass(type(parts_of(value)[2]), classes)
    if type(value) is not ValueProxy:
        return isinstance(value, classes)
    if value.__example__ is UNKNOWN:
        raise Refusal("it branches on the type of a result")
    return isinstance(value.__example__, classes)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    if type(value) not in (ObjectProxy, ValueProxy, type(None)) or name.startswith("__"):
        raise Refusal(f"it uses `{name}`")
    return getattr(value, name, *default)


BUILTINS = {
    **allowed.BUILTINS,
    "isinstance": _isinstance,
    "getattr": _getattr,
    "hasattr": lambda value, name: _getattr(value, name, UNKNOWN) is not UNKNOWN,
}
