"""Serves a folder beside this file as a top-level package, with a module spec and distribution metadata.

A stand-in serves where the real package is absent, needs CUDA (see precedence.py) or cannot load. Only an import tells
a broken library from a working one, so that choice waits for the import.

Inside a stand-in's folder, import siblings relatively and the rest of npu_compat by its full name.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from npu_compat.core import callers, routes
from npu_compat.core.edits import Edits
from npu_compat.core.extras import INSTALL_VIDEO
from npu_compat.core.import_watch import DelegatingFinder, InterposedLoader, is_installed
from npu_compat.core.versions import release_of
from npu_compat.standins.absent import absent_names, not_supplied
from npu_compat.standins.table import STAND_INS, StandIn

_FOLDER = os.path.dirname(__file__)


def provide(edits: Edits, package: str) -> None:
    finder = _StandInFinder(STAND_INS[package])
    finder.install()
    edits.on_undo(finder.withdraw)
    _correct_earlier_answers(edits, package)


def is_served(package: str) -> bool:
    """Whether importing this package gives the stand-in."""
    return any(isinstance(each, _StandInFinder) and each.serves(package) for each in sys.meta_path)


def _is_ours(module: str) -> bool:
    return str(getattr(sys.modules.get(module), "__file__", "")).startswith(_FOLDER)


def _explaining_absent_names(spec: ModuleSpec | None) -> ModuleSpec | None:
    """Makes a module of a stand-in answer a name that it lacks with what the stand-in does have."""

    def execute(module: ModuleType, run: Callable[[], None]) -> None:
        run()
        vars(module)["__getattr__"] = absent_names(module.__name__)

    if spec is not None and spec.loader is not None:
        spec.loader = InterposedLoader(spec.loader, execute)  # type: ignore[assignment]
    return spec


def _normalised(distribution: str) -> str:
    return distribution.lower().replace("-", "_").replace(".", "_")


def _take_modules(package: str) -> dict[str, ModuleType]:
    """Remove a package and its submodules from ``sys.modules``, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


class _StandInFinder(DelegatingFinder):
    def __init__(self, row: StandIn) -> None:
        super().__init__()
        self._row, self._name = row, row.package
        self._displaced: dict[str, ModuleType] = {}
        self._real_has_failed = False

    def install(self) -> None:
        super().install()
        if self._name not in sys.modules:
            _take_modules(self._name)  # The submodules that a failed import left would hide the stand-in's.
            return
        loaded = sys.modules[self._name]
        if not self._can_serve() or (loaded is None and self._tries_real()):
            return
        spec = getattr(loaded, "__spec__", None)
        is_bare_folder = spec is not None and spec.origin is None and hasattr(loaded, "__path__")
        if is_bare_folder or not self._tries_real() or (spec is not None and not self._may_work(spec)):
            self._displaced = _take_modules(self._name)
        elif fault := _silent_fault(loaded):
            self._replace(loaded, fault)

    def withdraw(self) -> None:
        super().withdraw()
        for name in (self._name, *self._row.extensions):
            if _is_ours(name):
                _take_modules(name)
        sys.modules.update(self._displaced)

    def _can_serve(self) -> bool:
        if self._row.video:
            return is_installed("av")
        return not any(map(is_installed, self._row.yields_to))

    def _tries_real(self) -> bool:
        return bool(self._row.video or self._row.cuda_sign) and not self._real_has_failed

    def _may_work(self, spec: ModuleSpec) -> bool:
        from npu_compat.standins import precedence  # Most processes meet no installed copy, and never need it.

        return precedence.may_work(self._row, spec)

    def _real_spec(self) -> ModuleSpec | None:
        spec = self.ask_others(self._name) if self._tries_real() else None
        # A bare folder, such as a checkout of the library or what an uninstall left, has no loader.
        return spec if spec is not None and hasattr(spec.loader, "exec_module") and self._may_work(spec) else None

    def serves(self, package: str) -> bool:
        if package != self._name:
            return False
        if sys.modules.get(self._name) is not None:
            return _is_ours(self._name)
        return self._can_serve() and self._real_spec() is None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._row.extensions and self.serves(self._name):
            folder = os.path.join(_FOLDER, self._name, "extensions")
            return _explaining_absent_names(PathFinder.find_spec(name, [folder]))
        if name.partition(".")[0] != self._name or self.is_asking(name):
            return None
        if name != self._name:
            if not _is_ours(self._name):
                return None
            spec = self.ask_others(name, path)
            # importlib.util.find_spec comes here too. It only asks, and must get None.
            if spec is None and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
                raise ModuleNotFoundError(not_supplied(name), name=name)
            return _explaining_absent_names(spec)
        if not (self._row.video or self._can_serve()):
            return None
        if (spec := self._real_spec()) is not None:
            spec.loader = InterposedLoader(spec.loader, self._try_real)  # type: ignore[assignment]
            return spec
        return _explaining_absent_names(PathFinder.find_spec(name, [_FOLDER])) if self._can_serve() else None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        wanted = getattr(context, "name", None)
        is_asked_for = wanted is None or _normalised(wanted) in (self._name, _normalised(self._row.distribution))
        if not is_asked_for or getattr(context, "path", sys.path) is not sys.path or not self._can_serve():
            return
        if self._row.unlisted_for and callers.package_outside_torch(sys._getframe(1)) in self._row.unlisted_for:
            return
        if wanted:
            self._choose_now_if_newer(context)
        if self._real_spec() is None:
            from npu_compat.standins.metadata import StandInDistribution  # importlib.metadata is slow to import.

            yield StandInDistribution(self._row, _FOLDER)

    def _choose_now_if_newer(self, context: Any) -> None:
        """A newer version than the stand-in's would send callers to features that are gone once it is replaced."""
        torch_is_loading = getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False)
        if not self._row.video or self._name in sys.modules or torch_is_loading or self._real_spec() is None:
            return
        installed = next(iter(PathFinder.find_distributions(context)), None)
        if installed is not None and release_of(installed.version or "") > release_of(self._row.version):
            importlib.import_module(self._name)

    def _try_real(self, module: ModuleType, run: Callable[[], None]) -> None:
        try:
            run()
            if self._row.loads_in != self._name and importlib.util.find_spec(self._row.loads_in):
                importlib.import_module(self._row.loads_in)
            fault = _silent_fault(module)
        except Exception as error:
            if not self._can_serve():
                kind = next((kind for kind in (ImportError, OSError) if isinstance(error, kind)), RuntimeError)
                advice = f"{self._name} is installed but cannot load. npu_compat can replace it: {INSTALL_VIDEO}"
                raise kind(f"{error}\n\n{advice}") from error
            fault = _first_cause(error)
        if fault and self._can_serve():
            self._replace(module, fault)

    def _replace(self, module: ModuleType, fault: str) -> None:
        """Turn the real package into the stand-in. It stays the same object, which other threads may be waiting for."""
        name = self._name
        self._real_has_failed = True
        for loaded in list(sys.modules):
            if loaded.startswith(f"{name}."):
                del sys.modules[loaded]
        spec: Any = _explaining_absent_names(PathFinder.find_spec(name, [_FOLDER]))
        fresh = vars(importlib.util.module_from_spec(spec))
        spec._initializing = True  # Python makes other threads' imports wait while this flag is set.
        try:
            vars(module).update(fresh)
            for stale in vars(module).keys() - fresh.keys():
                delattr(module, stale)
            spec.loader.exec_module(module)
        finally:
            spec._initializing = False
        instead = "PyAV decodes" if self._row.video else "npu_compat's stand-in serves"
        routes.fallback("changed", name, f"the installed {name} cannot load ({fault}), so {instead} in its place.")


def _silent_fault(module: ModuleType) -> str | None:
    """Newer releases of torchcodec import without FFmpeg, and fail only when they decode."""
    return "it found no FFmpeg libraries" if getattr(module, "ffmpeg_major_version", "") is None else None


def _first_cause(error: BaseException) -> str:
    """One line. torchcodec's own message runs to pages, and the missing library is named only in its tracebacks."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in lines if "cannot open shared object" in line or "undefined symbol" in line), lines[0])


def _correct_earlier_answers(edits: Edits, package: str) -> None:
    """transformers and datasets remember whether a package exists, and may have asked before the layer was on."""
    if not STAND_INS[package].video:
        return
    remembered = (
        ("transformers.utils.import_utils", f"_{package}_available"),
        ("datasets.config", f"{package.upper()}_AVAILABLE"),
    )
    for module_name, flag in remembered:
        module = sys.modules.get(module_name)
        if module is not None and vars(module).get(flag) is False and importlib.util.find_spec(package):
            edits.set(module, flag, True)
    if (checks := sys.modules.get("transformers.utils.import_utils")) is not None:
        for name, check in list(vars(checks).items()):
            if name.startswith(f"is_{package}_") and hasattr(check, "cache_clear"):
                check.cache_clear()
                edits.on_undo(check.cache_clear)
