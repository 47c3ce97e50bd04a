"""Serves a stand-in for a library that is absent or cannot load, and leaves a working one alone.

Only an import can tell a broken library from a working one, so the choice waits until somebody imports it.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.import_watch import InterposedLoader
from npu_compat.standins.finder import StandInFinder, take_modules


class Library(NamedTuple):
    name: str  # Of the package and of its distribution.
    version: str  # What the stand-in claims.
    needs: str  # The package without which there is no stand-in.
    remedy: str  # How to get that package.
    # For a library that imports even when it cannot work: says why it cannot, or returns None.
    fault_of: Callable[[ModuleType], str | None] = lambda module: None
    submodule: str | None = None  # One that must import too.


def is_installed(package: str) -> bool:
    if sys.modules.get(package) is not None:
        return True
    try:
        spec = importlib.util.find_spec(package)
    except ImportError:
        return False
    return spec is not None and spec.origin is not None


def substitute(edits: Edits, library: Library) -> None:
    finder = _Chooser(library)
    sys.meta_path.insert(0, finder)
    edits.on_undo(finder.withdraw)
    if library.name not in sys.modules:
        take_modules(library.name)  # What a failed import left behind would be found before the stand-in's modules.
    elif (loaded := sys.modules[library.name]) is not None and finder.has_stand_in():
        if getattr(loaded.__spec__, "origin", "") is None and hasattr(loaded, "__path__"):
            finder.displace()  # A bare folder of that name.
        elif (fault := library.fault_of(loaded)) is not None:
            finder.replace(loaded, fault)


class _Chooser:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._stand_in = StandInFinder(library.name, library.name, library.version)
        self._displaced: dict[str, ModuleType] = {}
        self._searching: set[int] = set()
        self._real_is_broken = False

    def has_stand_in(self) -> bool:
        return is_installed(self._library.needs)

    def _real_spec(self) -> ModuleSpec | None:
        if self._real_is_broken:
            return None
        self._searching.add(threading.get_ident())
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(self._library.name, None) for finder in finders)), None)
        finally:
            self._searching.discard(threading.get_ident())
        # A bare folder, such as a checkout of the library or what an uninstall left, has no loader.
        return spec if spec is not None and hasattr(spec.loader, "exec_module") else None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._library.name or threading.get_ident() in self._searching:
            return None
        if (spec := self._real_spec()) is not None:
            spec.loader = InterposedLoader(spec.loader, self._try_real)  # type: ignore[assignment]
            return spec
        return self._stand_in.find_spec(name, path) if self.has_stand_in() else None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        for distribution in self._stand_in.find_distributions(context):
            if getattr(context, "name", None):
                self._settle_if_version_would_mislead(context)
            if self._real_spec() is None and self.has_stand_in():
                yield distribution

    def _settle_if_version_would_mislead(self, context: Any) -> None:
        """A newer version than the stand-in's would send callers to features that are gone once it is replaced."""
        name = self._library.name
        torch_is_loading = getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False)
        if name in sys.modules or torch_is_loading or self._real_spec() is None or not self.has_stand_in():
            return
        installed = next(iter(importlib.machinery.PathFinder.find_distributions(context)), None)
        if installed is not None and _release(installed.version or "") > _release(self._library.version):
            importlib.import_module(name)

    def _try_real(self, module: ModuleType, run: Callable[[], None]) -> None:
        library = self._library
        try:
            run()
            if library.submodule and importlib.util.find_spec(submodule := f"{library.name}.{library.submodule}"):
                importlib.import_module(submodule)
            fault = library.fault_of(module)
        except Exception as error:
            if not self.has_stand_in():
                kind = next((kind for kind in (ImportError, OSError) if isinstance(error, kind)), RuntimeError)
                advice = f"{library.name} is installed but cannot load. npu_compat can replace it: {library.remedy}"
                raise kind(f"{error}\n\n{advice}") from error
            fault = _first_cause(error)
        if fault is not None and self.has_stand_in():
            self.replace(module, fault)

    def displace(self) -> None:
        self._displaced.update(take_modules(self._library.name))

    def replace(self, module: ModuleType, fault: str) -> None:
        """Turn the real package into the stand-in. It stays the same object, which other threads may be waiting for."""
        name = self._library.name
        self._real_is_broken = True
        for loaded in list(sys.modules):
            if loaded.startswith(f"{name}."):
                del sys.modules[loaded]
        spec: Any = self._stand_in.find_spec(name, None)
        fresh = vars(importlib.util.module_from_spec(spec))
        spec._initializing = True  # Makes those threads wait.
        try:
            vars(module).update(fresh)
            for stale in vars(module).keys() - fresh.keys():
                delattr(module, stale)
            spec.loader.exec_module(module)
        finally:
            spec._initializing = False
        routes.fallback("changed", name, f"the installed {name} cannot load ({fault}), so PyAV decodes in its place.")

    def withdraw(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        if self._stand_in.made(sys.modules.get(self._library.name)):
            take_modules(self._library.name)
        sys.modules.update(self._displaced)


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2] if part.isdigit()]


def _first_cause(error: BaseException) -> str:
    """One line. torchcodec's own message runs to pages, and the missing library is named only in its tracebacks."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in lines if "cannot open shared object" in line or "undefined symbol" in line), lines[0])
