"""Applies named patches as their targets are imported, and undoes them."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from npu_compat.core import hardware, settings
from npu_compat.core.edits import Edits, rebind_early_imports
from npu_compat.core.import_watch import ImportWatch, lacks_submodule
from npu_compat.core.versions import release_of

# torch and torch_npu import each other, so neither is complete until both imports have ended.
_TORCH_STACK = ("torch", "torch_npu")


class Patch(NamedTuple):
    name: str
    target: str | None  # The module whose import it waits for. None applies it at once, so it must not import torch.
    function: str  # "module:function" under npu_compat. It takes an Edits, and is imported only when due.
    summary: str  # One sentence for the support table.
    since: str = ""  # The library's first release with a dotted target. In a later one, a missing target is a loss.
    arguments: tuple[str, ...] = ()  # These follow the Edits.
    deferred: bool = False  # The function, and the import of its module, wait for the first use of a card.


class Skip(Exception):
    """Raised by a patch that is not needed here, so the user loses nothing. The message is the reason."""


class Lost(Exception):
    """Raised by a patch that is needed, but whose library no longer has what it changes. The user is warned."""


class Conflict(RuntimeError):
    """Raised by a patch when the program cannot go on as written. It reaches the user."""


class PatchTable:
    def __init__(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        self.names = frozenset(patch.name for patch in patches)
        self.active = False
        self.reason: str | None = None
        self._states: dict[str, tuple[str, str | None]] = {}
        self._applied: list[Edits] = []
        self._deferred: list[tuple[Patch, Edits]] = []
        self._warned: set[str] = set()
        # The lock guards the bookkeeping only. A patch imports modules, and doing that under a lock can deadlock.
        self._lock = threading.Lock()
        targets = {patch.target for patch in patches if patch.target}
        packages = {target.partition(".")[0] for target in targets}
        self._watch = ImportWatch({*targets, *packages, *_TORCH_STACK}, self._apply_due, self._import_failed)

    def stay_off(self, reason: str) -> None:
        self.reason = reason
        self._states = dict.fromkeys(self.names, ("off", None))

    def start(self, disabled: Collection[str]) -> None:
        with self._lock:
            if self.active:
                return
            self.active, self.reason = True, None
            for patch in self._patches:
                waiting = ("pending", f"{patch.target} is not imported")
                self._states[patch.name] = ("skipped", "NPU_COMPAT_DISABLE") if patch.name in disabled else waiting
        self._watch.install()
        with _without_garbage_collection():
            self._apply_due()
            rebind_early_imports(self._applied)

    def stop(self, reason: str) -> None:
        with self._lock:
            if not self.active:
                return
            self.active = False
            self.stay_off(reason)
            applied, self._applied = self._applied, []
        self._watch.withdraw()
        for edits in reversed(applied):
            edits.undo()

    def describe(self) -> dict[str, dict[str, str | None]]:
        return {
            patch.name: dict(zip(("state", "reason"), self._states[patch.name], strict=True), summary=patch.summary)
            for patch in self._patches
        }

    def _apply_due(self, just_imported: str | None = None) -> None:
        torch_is_loading = any(map(self._watch.is_running, _TORCH_STACK))
        if self.active and not torch_is_loading and self._watch.is_imported("torch"):
            self._load_torch_npu()
        # A patch may import the target of a later patch. Only that later patch then applies out of order.
        all_of_them = just_imported is None or just_imported in _TORCH_STACK
        for patch in self._patches:
            target = patch.target or ""
            package = target.partition(".")[0]
            if not all_of_them and just_imported not in (target, package):
                continue
            if not target or self._is_ready(target, torch_is_loading):
                self._apply_once(patch, _defer if patch.deferred else _call)
            elif self._is_ready(package, torch_is_loading) and lacks_submodule(target):
                self._apply_once(patch, _explain_missing_target)

    def _is_ready(self, target: str, torch_is_loading: bool) -> bool:
        return self._watch.is_imported(target) and not (torch_is_loading and target.partition(".")[0] in _TORCH_STACK)

    def _load_torch_npu(self) -> None:
        """torch imports torch_npu itself, unless torch is old or TORCH_DEVICE_BACKEND_AUTOLOAD=0."""
        if "torch_npu" in sys.modules:
            return
        try:
            importlib.import_module("torch_npu")
        except Exception as error:
            if not self.active and settings.card_required():
                raise RuntimeError(f"NPU_COMPAT_REQUIRE=1, but {self.reason}") from error
            if self.active:
                raise

    def _import_failed(self, name: str, error: Exception) -> None:
        if name == "torch_npu" and self.active and not isinstance(error, Conflict):
            self.stop(hardware.unusable_torch_npu(error))
            warnings.warn(f"npu_compat is off: {self.reason}", RuntimeWarning, stacklevel=1)

    def _apply_once(self, patch: Patch, apply: Callable[[Patch, Edits], None]) -> None:
        edits = Edits()
        with self._lock:
            if self._states[patch.name][0] != "pending":
                return
            self._states[patch.name] = ("applied", None)
            self._applied.append(edits)
        self._attempt(patch, edits, functools.partial(apply, patch, edits))
        if edits.deferred:
            self._await_first_use(patch, edits)

    def _await_first_use(self, patch: Patch, edits: Edits) -> None:
        with self._lock:
            is_first = not self._deferred
            self._deferred.append((patch, edits))
        if is_first:
            # torch_npu calls this as it initialises, before any tensor is on a card, or at once if it has done so.
            importlib.import_module("torch_npu").npu._lazy_call(self._apply_deferred)

    def _apply_deferred(self) -> None:
        with self._lock:
            due, self._deferred = self._deferred, []
        for patch, edits in due:
            while edits.deferred:
                self._attempt(patch, edits, edits.deferred.pop(0))

    def _attempt(self, patch: Patch, edits: Edits, work: Callable[[], object]) -> None:
        try:
            work()
        except Skip as reason:
            edits.undo()
            self._states[patch.name] = ("skipped", str(reason))
        except Conflict as error:
            self.stop(str(error))
            raise
        except Exception as error:
            edits.undo()
            why = str(error) if isinstance(error, Lost) else f"{type(error).__name__}: {error}"
            self._states[patch.name] = ("failed", why)
            if patch.name not in self._warned:
                self._warned.add(patch.name)
                message = f"npu_compat: the patch {patch.name!r} failed and is off ({why})."
                warnings.warn(f"{message} This is lost: {patch.summary}", RuntimeWarning, stacklevel=1)
        if not self.active:  # Another thread called deactivate() meanwhile.
            edits.undo()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Patches make only objects that stay. With torch loaded, one full collection takes as long as all of them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _defer(patch: Patch, edits: Edits) -> None:
    edits.defer(functools.partial(_call, patch, edits))


def _call(patch: Patch, edits: Edits) -> None:
    module, _, function = patch.function.partition(":")
    getattr(importlib.import_module(f"npu_compat.{module}"), function)(edits, *patch.arguments)
    if edits.is_empty():
        raise Lost("it found nothing to change")


def _explain_missing_target(patch: Patch, edits: Edits) -> None:
    package = str(patch.target).partition(".")[0]
    version = str(getattr(sys.modules[package], "__version__", ""))
    kind = Skip if release_of(version) < release_of(patch.since) else Lost
    raise kind(f"{package} {version} has no {patch.target}")
