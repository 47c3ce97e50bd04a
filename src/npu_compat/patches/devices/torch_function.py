"""Keeps torch's functions recognisable to ``__torch_function__`` handlers, although the layer has wrapped them.

A handler compares the function that it is given with ``torch.zeros``, or looks it up in a table. So torch is made to
hand over the wrapper, which is what ``torch.zeros`` now names, and each table that was built before the layer gets the
wrapper beside the original. ``deactivate()`` does the reverse for the tables that were built meanwhile.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
import torch._library.utils  # Its table tells fx which nodes are random, and so must not be removed.
import torch.utils._device

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import torch_private

_C: Any = torch._C
_TABLE_TYPES = (dict, set, frozenset, list, tuple)
# These parts of torch are imported with it, and look up functions in tables of their own.
_PARTS_WITH_TABLES = ("torch.ao.quantization.", "torch.masked.", "torch._library.utils")


def apply(edits: Edits) -> None:
    wrappers = dict(torch_private.WRAPPED_METHODS)
    # A C function finds the object that it hands over by looking up its own name in one of these places.
    for wrapper, builtin in torch_private.WRAPPED_BUILTINS.items():
        name = builtin.__name__
        if getattr(_C._VariableFunctions, name, None) is builtin:
            torch_private.set_on_c_class(edits, _C._VariableFunctionsClass, name, staticmethod(wrapper))
        elif homes := [home for home in (_C._fft, _C._linalg, _C._special) if vars(home).get(name) is builtin]:
            edits.set(homes[0], name, wrapper)
        else:
            continue
        wrappers[wrapper] = builtin
    _extend_tables({id(original): wrapper for wrapper, original in wrappers.items()})
    edits.on_undo(lambda: _extend_tables({id(wrapper): original for wrapper, original in wrappers.items()}))


def _extend_tables(twins: Mapping[int, object]) -> None:
    """`twins` maps the id of a function to the function that is to be treated like it."""
    _extended(torch.utils._device._device_constructors(), twins)
    for owner in _owners_of_tables():
        for name, value in list(vars(owner).items()):
            table = _extended(value, twins) if issubclass(type(value), _TABLE_TYPES) else value
            if table is not value:
                setattr(owner, name, table)


def _extended(table: Any, twins: Mapping[int, object], look_inside: bool = True) -> Any:
    """The table with the twins of its functions added: the same object, unless it is immutable."""
    present = set(map(id, table))
    missing = {key: twins[id(key)] for key in list(table) if id(key) in twins and id(twins[id(key)]) not in present}
    if isinstance(table, dict):
        for function, twin in missing.items():
            table[twin] = table[function]
        for inner in list(table.values()) if look_inside else ():  # torchao keeps a table for each subclass.
            if issubclass(type(inner), dict | set):
                _extended(inner, twins, look_inside=False)
    elif isinstance(table, set):
        table.update(missing.values())
    elif isinstance(table, list):
        table.extend(missing.values())
    elif missing and type(table) in (tuple, frozenset):
        return type(table)((*table, *missing.values()))
    return table


def _owners_of_tables() -> Iterator[object]:
    """The classes that have a handler, their modules in torch, and their whole packages outside it."""
    handlers = [cls for cls in _all_classes() if "__torch_function__" in vars(cls)]
    yield from handlers
    homes = {str(cls.__module__) for cls in handlers}
    packages = {home.partition(".")[0] for home in homes} - {"torch", "torch_npu", "npu_compat"}
    for name, module in list(sys.modules.items()):
        is_wanted = name in homes or name.startswith(_PARTS_WITH_TABLES) or name.partition(".")[0] in packages
        if is_wanted and type(module) is ModuleType:
            yield module


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen = set()
    subclass: type
    for cls in found:
        for subclass in type.__subclasses__(cls):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                found.append(subclass)
    return found
