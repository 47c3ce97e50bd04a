"""The message for a part of a real package that its stand-in lacks."""

from __future__ import annotations

import opcode
import sys
from collections.abc import Callable
from typing import NoReturn

from npu_compat.standins.table import STAND_INS


def not_supplied(name: str) -> str:
    name = name.removeprefix("npu_compat.standins.")
    row = STAND_INS[name.partition(".")[0]]
    return f"{name} is not supplied by npu_compat's stand-in for {row.distribution} {row.version}. It has {row.has}."


def absent_names(module: str) -> Callable[[str], NoReturn]:
    """A ``__getattr__`` for a module of a stand-in."""

    def refuse(name: str) -> NoReturn:
        # hasattr() needs an AttributeError, but "from ... import" would replace that error's message with its own.
        caller = sys._getframe().f_back
        is_import = caller is not None and caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]
        raise (ImportError if is_import else AttributeError)(not_supplied(f"{module}.{name}"))

    return refuse
