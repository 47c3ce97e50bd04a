"""Calls back when chosen modules have been imported."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def is_installed(package: str) -> bool:
    """Whether a top-level package can be imported. A bare folder of its name does not count."""
    if package in sys.modules:
        return sys.modules[package] is not None
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def lacks_submodule(name: str) -> bool:
    """Whether an imported package has no file for this submodule. Nothing is imported to find out."""
    package, *parts = name.split(".")
    folders = list(filter(os.path.isdir, getattr(sys.modules.get(package), "__path__", ())))
    endings = ["", *importlib.machinery.all_suffixes()]
    paths = [os.path.join(folder, *parts) + ending for folder in folders for ending in endings]
    return bool(paths) and name not in sys.modules and not any(map(os.path.exists, paths))


class DelegatingFinder:
    """A finder that builds on what the others find. They may delegate too, so it must ignore its own question."""

    def __init__(self) -> None:
        self._asking: set[tuple[int, str]] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)  # type: ignore[arg-type]

    def withdraw(self) -> None:
        # The list is replaced, not changed, since another thread may be part-way through it.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def is_asking(self, name: str) -> bool:
        return (threading.get_ident(), name) in self._asking

    def ask_others(self, name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
        self._asking.add((threading.get_ident(), name))
        try:
            found = (finder.find_spec(name, path) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            return next(filter(None, found), None)
        finally:
            self._asking.discard((threading.get_ident(), name))


class ImportWatch(DelegatingFinder):
    """A finder that calls back as a watched module's code ends, before its importer goes on."""

    def __init__(
        self, names: Iterable[str], imported: Callable[[str], None], failed: Callable[[str, Exception], None]
    ) -> None:
        super().__init__()
        self._names = frozenset(names)
        self._imported, self._failed = imported, failed
        self._running: set[str] = set()

    def install(self) -> None:
        super().install()
        for name in self._names:
            spec: Any = getattr(sys.modules.get(name), "__spec__", None)
            if getattr(spec, "_initializing", False):
                importlib.import_module(name)  # This waits if another thread is importing the module.
                if spec._initializing and name not in self._running:
                    self._await_end(name, spec)

    def _await_end(self, name: str, spec: ModuleSpec) -> None:
        """Watch a module that is further up our own stack, as torchvision is when its import of torch starts the layer.

        Patching it half-made can crash the process. Its loader is running already, so the only sign of its end is that
        Python clears the `_initializing` flag of its spec.
        """
        spec_class = type(spec)

        def set_attribute(_: ModuleSpec, attribute: str, value: object) -> None:
            object.__setattr__(spec, attribute, value)
            if attribute == "_initializing":
                spec.__class__ = spec_class
                self._running.discard(name)
                self._imported(name)

        self._running.add(name)
        spec.__class__ = type(spec_class.__name__, (spec_class,), {"__setattr__": set_attribute})

    def is_running(self, name: str) -> bool:
        return name in self._running

    def is_imported(self, name: str) -> bool:
        return sys.modules.get(name) is not None and name not in self._running

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names or self.is_asking(name):
            return None
        spec = self.ask_others(name, path)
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

    def __reduce__(self) -> tuple[Any, ...]:
        """Programs keep the result of `find_spec` as a flag, and copy or pickle it. The copy gets the real loader."""
        import copy

        return copy.copy, (self._loader,)

    def exec_module(self, module: Any) -> None:
        # The module keeps its real loader, which importlib.resources and reload() look at.
        module.__loader__ = module.__spec__.loader = self._loader
        self._around(module, lambda: self._loader.exec_module(module))
