"""What traced code holds in place of tensors and other objects. It can record, and can change nothing."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from npu_compat.fusion.graph import Node

if TYPE_CHECKING:
    from npu_compat.fusion.tracer import Tracer

# These have no side effect, and the shape of their result does not depend on any value in a tensor.
CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16", "double"})
PURE = CASTS | frozenset(
    """add sub mul div true_divide neg pow square sqrt rsqrt reciprocal mean sum silu gelu sigmoid tanh cos sin rms_norm
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute expand expand_as contiguous
    narrow chunk split unbind cat concat concatenate stack repeat repeat_interleave tile""".split()  # noqa: SIM905
)
EFFECTS = frozenset({"linear", "matmul", "dropout"})
UNKNOWN: Any = object()


class Refusal(BaseException):
    """The code does something that a trace cannot stand for. No ``except Exception`` in that code may catch this."""


def _refusing(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Refusal(reason)

    return refuse


class Value:
    """A tensor, a size other than the last, or a result that is not known during the trace."""

    __slots__ = ("_example", "_node", "_tracer")
    _example: Any
    _node: Node
    _tracer: Tracer

    def __init__(self, tracer: Tracer, node: Node, example: Any) -> None:
        for name, value in (("_tracer", tracer), ("_node", node), ("_example", example)):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in PURE or name in EFFECTS:
            return lambda *args, **kwargs: self._tracer.record(name, None, (self, *args), kwargs)
        if name == "size":
            return lambda dim=None: self._shape() if dim is None else self._size(dim)
        if name == "dim":
            return self._rank
        if name in ("shape", "ndim"):
            return self._shape() if name == "shape" else self._rank()
        if name == "dtype" and self._node.dtype:
            return self._node.dtype
        if name in ("dtype", "device", "T"):
            return self._tracer.record("getattr", getattr, (self, name), {})
        raise Refusal(f"it uses `{name}`")

    def __getitem__(self, index: Any) -> Any:
        return self._tracer.record("getitem", operator.getitem, (self, index), {})

    def __neg__(self) -> Any:
        return self._tracer.record("neg", operator.neg, (self,), {})

    def _rank(self) -> Any:
        if (shape := self._node.shape) is None:
            return self._tracer.record("dim", None, (self,), {})
        if self._node.op != "input":
            self._tracer.graph.require(self._node, f"{{}}.dim() == {len(shape)}")
        return len(shape)

    def _size(self, dim: Any) -> Any:
        """The last size is a plain number, and a guard. The others stay open, so one trace serves every length."""
        source, shape = self._node, self._node.shape
        if shape and type(dim) is int and dim in (-1, len(shape) - 1):
            self._tracer.graph.fix_width(source)
            return shape[-1]
        while source.op == "cast":
            source = source.args[0]
        return self._tracer.record("size", None, (Value(self._tracer, source, self._example), dim), {})

    def _shape(self) -> Any:
        if (shape := self._node.shape) is None:
            return self._tracer.record("size", None, (self,), {})
        return tuple(map(self._size, range(len(shape))))

    def __iter__(self) -> Iterator[Any]:
        """Only ``gate, up = x.split(width)`` is followed. The statement that unpacks it tells the number of parts."""
        caller = sys._getframe(1)
        instruction, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if self._node.op != "split" or dis.opname[instruction] != "UNPACK_SEQUENCE":
            raise Refusal("it unpacks a value of unknown length")
        parts = self._tracer.record("unpack", _unpacked, (self, count), {})
        return iter([parts[index] for index in range(count)])

    __bool__ = __index__ = __int__ = __float__ = __len__ = __hash__ = __contains__ = _refusing(  # type: ignore[assignment]
        "it branches on a shape or a value"
    )
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refusing("it compares a shape or a value")  # type: ignore[assignment]
    __setattr__ = __setitem__ = _refusing("it changes a tensor in place")
    __format__ = __repr__ = _refusing("it formats a tensor")  # type: ignore[assignment]


def _unpacked(parts: tuple[Tensor, ...], count: int) -> tuple[Tensor, ...]:
    if len(parts) != count:
        raise ValueError(f"{'too many' if len(parts) > count else 'not enough'} values to unpack (expected {count})")
    return parts


def _add_arithmetic(name: str, op: str) -> None:
    function = getattr(operator, name)

    def in_place(self: Value, other: Any) -> Any:
        if type(self._example) is not int:
            raise Refusal("it changes a tensor in place")
        return function(self, other)

    setattr(Value, f"__{name}__", lambda self, other: self._tracer.record(op, function, (self, other), {}))
    setattr(Value, f"__r{name}__", lambda self, other: self._tracer.record(op, function, (other, self), {}))
    setattr(Value, f"__i{name}__", in_place)


for _name in ("add", "sub", "mul", "pow", "floordiv", "mod", "matmul"):
    _add_arithmetic(_name, _name)
_add_arithmetic("truediv", "div")


class Holder:
    """Any other object, such as a module, a configuration or ``torch``. Each attribute that is read becomes a guard."""

    __slots__ = ("_parts",)

    def __init__(self, tracer: Tracer, variable: str, real: Any) -> None:
        object.__setattr__(self, "_parts", (tracer, variable, real))

    def __getattribute__(self, name: str) -> Any:
        return parts_of(self)[0].attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return parts_of(self)[0].call(self, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return parts_of(self)[0].item(self, key)

    __bool__ = __len__ = __hash__ = __eq__ = __ne__ = __iter__ = __contains__ = _refusing(  # type: ignore[assignment]
        "it uses an object in a way that cannot be guarded"
    )
    __format__ = __repr__ = _refusing("it formats an object")  # type: ignore[assignment]
    __setattr__ = __delattr__ = __setitem__ = _refusing("it sets an attribute or an item")


def parts_of(holder: Holder) -> tuple[Tracer, str, Any]:
    """Its tracer, the variable that holds the real object in the guards, and that object."""
    return object.__getattribute__(holder, "_parts")


def is_instance(value: Any, kinds: Any) -> bool:
    """``isinstance`` for traced code. Types are guarded, so the answer holds for every call that passes the guards."""
    kinds = tuple(parts_of(each)[2] if type(each) is Holder else each for each in _as_tuple(kinds))
    if type(value) is Holder:
        return isinstance(parts_of(value)[2], kinds)
    if type(value) is not Value:
        return isinstance(value, kinds)
    if value._example is UNKNOWN:
        raise Refusal("it branches on the type of a result")
    is_result = isinstance(value._example, Tensor) and value._node.op != "input"
    return issubclass(Tensor, kinds) if is_result else isinstance(value._example, kinds)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def writes(op: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether the arguments make an operator, which is otherwise pure, change a tensor in place."""
    return bool(kwargs.get("inplace") or "out" in kwargs or (op == "silu" and any(args[1:])))


def operator_name(function: Any) -> str | None:
    """The name of one of torch's functions."""
    name = getattr(function, "__name__", None)
    if isinstance(name, str) and str(getattr(function, "__module__", "")).partition(".")[0] == "torch":
        return name if any(getattr(home, name, None) is function for home in (torch, torch.nn.functional)) else None
    return None
