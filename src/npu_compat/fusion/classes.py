"""Tells of each subclass of ``nn.Module``, once, as it is defined. Nothing is added to building or calling a module."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from npu_compat.core.edits import Edits

NOT_MODELS = ("torch", "torch_npu", "torchair", "npu_compat")


def watch(edits: Edits, visit: Callable[[type[nn.Module]], None]) -> None:
    """Call `visit` for the classes that exist outside torch, and for each later one."""
    earlier = vars(nn.Module).get("__init_subclass__")
    seen: weakref.WeakSet[type] = weakref.WeakSet()

    def see(cls: type[nn.Module]) -> None:
        if str(cls.__module__).partition(".")[0] not in NOT_MODELS and cls not in seen:
            seen.add(cls)
            visit(cls)

    def __init_subclass__(cls: type[nn.Module], **options: Any) -> None:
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


def _subclasses(cls: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)
