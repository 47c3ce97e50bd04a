"""The messages for the parts of a real package that its stand-in lacks."""

from __future__ import annotations

import opcode
import sys
from collections.abc import Callable, Collection
from types import FrameType, ModuleType
from typing import Any, NoReturn

from npu_compat.standins.table import STAND_INS


def not_supplied(name: str) -> str:
    package = name.partition(".")[0]
    row = next(row for row in STAND_INS.values() if package in (row.package, *row.extensions))
    return f"{name} is not supplied by npu_compat's stand-in for {row.distribution} {row.version}. It has {row.has}."


def absent_names(module: str) -> Callable[[str], NoReturn]:
    """The ``__getattr__`` that the finder gives to each module of a stand-in."""

    def refuse(name: str) -> NoReturn:
        # hasattr() needs an AttributeError, but "from ... import" would replace that error's message with its own.
        # Python also needs an AttributeError before it looks for a submodule in sys.modules, where a mock may be.
        is_import = _is_importing(sys._getframe().f_back) and f"{module}.{name}" not in sys.modules
        raise (ImportError if is_import else AttributeError)(not_supplied(f"{module}.{name}"))

    return refuse


def refusal(what: str, flag: str = "") -> NotImplementedError:
    """The error for something that a stand-in has a name for, and does not do. `flag` is Megatron's option for it."""
    remedy = f"Leave it out. In Megatron, drop {flag}." if flag else "Leave it out."
    return NotImplementedError(f"npu_compat does not support {what} on the NPU. {remedy}")


def refuse_unless_default(owner: str, flag: str = "", **arguments: object) -> None:
    """Refuses each of these arguments that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise refusal(f"{owner}'s argument {name}", flag)


def refused_class(name: str, flag: str) -> type:
    """A name that callers import or mention whatever their options are, and call only under `flag`."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(name, flag)

    return type(name.rpartition(".")[2], (), {"__init__": refuse})


def withhold_from(packages: Collection[str], module: str) -> None:
    """Makes `from module import name` fail in these packages, which would give up code of their own for that name."""

    class Withheld(ModuleType):
        # The module's own `__getattr__` is called from the method below, and so cannot tell that this is an import.
        __getattr__ = staticmethod(absent_names(module))  # type: ignore[assignment, misc]

        def __getattribute__(self, name: str) -> Any:
            package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if package in packages and _is_importing(sys._getframe(1)) and not name.startswith("__"):
                raise ImportError(f"npu_compat's stand-in for {module} is not offered to {package}")
            return super().__getattribute__(name)

    sys.modules[module].__class__ = Withheld


def _is_importing(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == opcode.opmap["IMPORT_FROM"]
