"""Makes the flash_attn stand-in importable, and says so when a part of the real package is asked for in vain."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from types import ModuleType
from typing import NoReturn

from npu_compat.core.edits import Edits
from npu_compat.standins import finder

VERSION = "2.8.3"


def _not_supplied(name: str) -> str:
    return (
        f"{name} is not supplied by npu_compat's stand-in for flash-attn {VERSION}. It has the seven attention "
        "functions, bert_padding, layers.rotary, the RMS and layer norms, swiglu and the cross-entropy loss."
    )


class _AbsentModules:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if not name.startswith("flash_attn.") or PathFinder.find_spec(name, path) is not None:
            return
        # importlib.util.find_spec comes here too. It only asks, and must get None.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(_not_supplied(name), name=name)


def absent_names(module: str) -> Callable[[str], NoReturn]:
    """A ``__getattr__`` for a module of the stand-in."""

    def refuse(name: str) -> NoReturn:
        import opcode

        # hasattr() needs an AttributeError, but "from ... import" would replace its message.
        caller = sys._getframe().f_back
        is_import = caller is not None and caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]
        raise (ImportError if is_import else AttributeError)(_not_supplied(f"{module}.{name}"))

    return refuse


def provide(edits: Edits) -> None:
    finder.provide(edits, "flash_attn", distribution="flash-attn", version=VERSION)
    absent = _AbsentModules()
    sys.meta_path.append(absent)
    edits.on_undo(lambda: setattr(sys, "meta_path", [other for other in sys.meta_path if other is not absent]))
