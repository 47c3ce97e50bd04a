"""Serves a folder beside this file as a top-level package, with a module spec and distribution metadata."""

from __future__ import annotations

import importlib.machinery
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from npu_compat.core.edits import Edits

_FOLDER = os.path.dirname(__file__)


class StandInFinder:
    def __init__(self, package: str, distribution: str, version: str) -> None:
        self._package, self._distribution, self._version = package, distribution, version

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name == self._package:
            return importlib.machinery.PathFinder.find_spec(name, [_FOLDER])
        return None

    def made(self, module: ModuleType | None) -> bool:
        return getattr(module, "__file__", None) == os.path.join(_FOLDER, self._package, "__init__.py")

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        wanted = getattr(context, "name", None)
        in_sys_path = getattr(context, "path", sys.path) is sys.path
        if in_sys_path and (wanted is None or _normalised(wanted) == _normalised(self._distribution)):
            from npu_compat.standins.metadata import StandInDistribution  # importlib.metadata is slow to import.

            yield StandInDistribution(self._distribution, self._package, self._version, _FOLDER)


def _normalised(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")


def take_modules(package: str) -> dict[str, ModuleType]:
    """Remove a package and its submodules from ``sys.modules``, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


def provide(edits: Edits, package: str, *, distribution: str, version: str) -> None:
    """Make ``import package`` load ``standins/<package>/``, ahead of any installed copy.

    Inside that folder, import siblings relatively and the rest of npu_compat by its full name.
    """
    displaced = take_modules(package)
    finder = StandInFinder(package, distribution, version)
    sys.meta_path.insert(0, finder)

    def withdraw() -> None:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]
        take_modules(package)
        sys.modules.update(displaced)

    edits.on_undo(withdraw)
