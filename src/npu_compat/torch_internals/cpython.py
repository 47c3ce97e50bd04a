"""Two things that Python offers only through its C API: changing a C class, and making a builtin function."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from npu_compat.core.table import Lost

_IMMUTABLE_TYPE = 1 << 8
# tp_flags follows the object's header, which is larger under free threading, and 19 fields of a pointer's size.
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
_METH_VARARGS, _METH_KEYWORDS, _METH_FASTCALL = 0x1, 0x2, 0x80


@contextlib.contextmanager
def writable(cls: type) -> Iterator[None]:
    """Clear the flag that stops a class written in C from being changed."""
    flags = ctypes.c_ulong.from_address(id(cls) + _FLAGS_OFFSET)
    if flags.value != cls.__flags__:
        raise Lost(f"this Python lays out its types differently, so {cls.__name__} cannot be changed safely")
    immutable = flags.value & _IMMUTABLE_TYPE
    flags.value &= ~_IMMUTABLE_TYPE
    try:
        yield
    finally:
        flags.value |= immutable


class _MethodDef(ctypes.Structure):
    """PyMethodDef, which is part of Python's stable ABI."""

    _fields_ = (("name", ctypes.c_char_p), ("call", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


# A builtin calls its C function with its `__self__` and the arguments. These two C functions then call that `__self__`.
if hasattr(ctypes.pythonapi, "PyObject_Vectorcall"):
    _CALL, _CALL_FLAGS = ctypes.pythonapi.PyObject_Vectorcall, _METH_FASTCALL | _METH_KEYWORDS
else:  # Compat: python < 3.11. It does not export the faster function.
    _CALL, _CALL_FLAGS = ctypes.pythonapi.PyObject_Call, _METH_VARARGS | _METH_KEYWORDS
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def as_builtin(function: Callable[..., Any], module: str, name: str, doc: str | None) -> Callable[..., Any]:
    """A real builtin that calls `function`, to be stored as ``module.name``.

    A Python function in a builtin's place would become a method as a class attribute, as in ``reduce = torch.mean``.
    """
    call = ctypes.cast(_CALL, ctypes.c_void_p)
    definition = _MethodDef(name.encode(), call, _CALL_FLAGS, doc.encode() if doc else None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # The builtin reads it until Python has exited.
    receiver: Any = functools.partial(function)
    # A builtin is pickled as getattr(its `__self__`, its name), so the receiver is pickled as the module.
    receiver.__reduce_ex__ = lambda protocol: (importlib.import_module, (module,))
    builtin: Callable[..., Any] = _new_builtin(ctypes.addressof(definition), receiver, module)
    return builtin
