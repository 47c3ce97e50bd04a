"""Hooks ``nn.Module.__init_subclass__``, and calls a visitor once for each model class."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.torch_internals import trial

NOT_MODELS = ("torch", "torch_npu", "torchair", "npu_compat")

_Visitor = Callable[[type[nn.Module]], None]
# One hook serves all visitors, so their patches can be undone in any order.
_visitors: list[_Visitor] = []
_hook = Edits()


def watch(edits: Edits, visit: _Visitor) -> None:
    """Call `visit` for the classes that exist outside torch, and for each later one. Its faults fail no program."""
    seen: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()  # A metaclass may forbid hashing.

    def visit_once(cls: type[nn.Module]) -> None:
        if id(cls) not in seen:
            seen[id(cls)] = cls
            visit_safely(visit, cls)

    def stop() -> None:
        _visitors.remove(visit_once)
        if not _visitors:
            _hook.undo()

    if not _visitors:
        _install_hook()
    _visitors.append(visit_once)
    edits.on_undo(stop)
    for cls in _subclasses(nn.Module):
        visit_once(cls)


def _install_hook() -> None:
    earlier = vars(nn.Module).get("__init_subclass__")

    def __init_subclass__(cls: type[nn.Module], /, **options: Any) -> None:
        if earlier is None:
            super(nn.Module, cls).__init_subclass__(**options)
        else:
            earlier.__get__(None, cls)(**options)
        # DeepSpeed's zero.Init puts this method back already bound to nn.Module, so the new class must be sought.
        for each in _subclasses(cls) if cls is nn.Module else (cls,):
            for visit in list(_visitors):
                visit(each)

    _hook.set(nn.Module, "__init_subclass__", classmethod(__init_subclass__))


def visit_safely(visit: _Visitor, cls: type[nn.Module]) -> None:
    """A fault is entered in the run report. A warning would fail the class statement under ``-W error``."""
    try:
        if str(cls.__module__).partition(".")[0] not in NOT_MODELS:
            visit(cls)
    except Exception as error:
        if trial.is_fatal(error):
            raise
        why = f"inspecting it raised {trial.summary(error)}"
        routes.FUSIONS[f"{cls.__module__}.{cls.__qualname__}"] = {"kind": "class", "fused": False, "why": why}


def _subclasses(cls: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)
