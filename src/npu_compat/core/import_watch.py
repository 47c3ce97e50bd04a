"""Tells when chosen modules have been imported."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatch:
    """A finder that calls back as a watched module's code ends, before its importer goes on."""

    def __init__(
        self, names: Iterable[str], imported: Callable[[str], None], failed: Callable[[str, Exception], None]
    ) -> None:
        self._names = frozenset(names)
        self._imported, self._failed = imported, failed
        self._running: set[str] = set()
        self._searching: set[tuple[int, str]] = set()

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._names:
            # An import that another thread began before we were listening: wait for its end.
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                importlib.import_module(name)

    def stop(self) -> None:
        # A new list, since another thread may be part-way through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def is_running(self, name: str) -> bool:
        return name in self._running

    def is_imported(self, name: str) -> bool:
        return sys.modules.get(name) is not None and name not in self._running

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        search = (threading.get_ident(), name)
        if search in self._searching:  # Another finder is delegating, as we are.
            return None
        self._searching.add(search)
        try:
            found = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, found), None)
        finally:
            self._searching.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = InterposedLoader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, module: ModuleType, run: Callable[[], None]) -> None:
        name = module.__name__
        self._running.add(name)
        try:
            run()
        except Exception as error:
            self._failed(name, error)
            raise
        finally:
            self._running.discard(name)
        self._imported(name)


class InterposedLoader:
    """Has `around(module, run)` execute a module, where `run()` is its real loader's work."""

    def __init__(self, loader: Any, around: Callable[[ModuleType, Callable[[], None]], None]) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        # The module keeps its real loader, which importlib.resources and reload() look at.
        module.__loader__ = module.__spec__.loader = self._loader
        self._around(module, lambda: self._loader.exec_module(module))
