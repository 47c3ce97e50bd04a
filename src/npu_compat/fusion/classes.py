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


def watch(edits: Edits, visit: Callable[[type[nn.Module]], None]) -> None:
    """Call `visit` for the classes that exist outside torch, and for each later one. Its faults fail no program."""
    earlier = vars(nn.Module).get("__init_subclass__")
    seen: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()  # A metaclass may forbid hashing.

    def see(cls: type[nn.Module]) -> None:
        if id(cls) not in seen:
            seen[id(cls)] = cls
            visit_safely(visit, cls)

    def __init_subclass__(cls: type[nn.Module], /, **options: Any) -> None:
        if earlier is None:
            super(nn.Module, cls).__init_subclass__(**options)
        else:
            earlier.__get__(None, cls)(**options)
        # DeepSpeed's zero.Init puts this method back already bound to nn.Module, so the new class must be sought.
        for each in _subclasses(cls) if cls is nn.Module else (cls,):
            see(each)

    edits.set(nn.Module, "__init_subclass__", classmethod(__init_subclass__))
    for cls in _subclasses(nn.Module):
        see(cls)


def visit_safely(visit: Callable[[type[nn.Module]], None], cls: type[nn.Module]) -> None:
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
