"""Applies named patches as their targets are imported, and undoes them."""

from __future__ import annotations

import importlib
import sys
import threading
import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

from npu_compat.core import hardware, settings
from npu_compat.core.edits import Edits, rebind_early_imports
from npu_compat.core.import_watch import ImportWatch

# Either one imports the other part-way through, so neither is whole until both have ended.
_TORCH_STACK = ("torch", "torch_npu")


class Patch(NamedTuple):
    name: str
    target: str | None  # The module whose import it waits for. None applies it at once, so it must not import torch.
    function: str  # "module:function" under npu_compat. It takes an Edits, and is imported only when due.
    summary: str  # One sentence for the support table.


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
        # Held for bookkeeping only. A patch imports modules, and doing that under a lock can deadlock.
        self._lock = threading.Lock()
        targets = {patch.target for patch in patches if patch.target}
        self._watch = ImportWatch({*targets, *_TORCH_STACK}, self._apply_due, self._import_failed)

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
        self._watch.start()
        self._apply_due()
        rebind_early_imports(self._applied)

    def stop(self, reason: str) -> None:
        with self._lock:
            if not self.active:
                return
            self.active = False
            self.stay_off(reason)
            applied, self._applied = self._applied, []
        self._watch.stop()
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
        # A patch may import another's target. Only that one then goes out of turn.
        all_of_them = just_imported is None or just_imported in _TORCH_STACK
        for patch in self._patches:
            is_next = all_of_them or patch.target == just_imported
            if is_next and (patch.target is None or self._is_ready(patch.target, torch_is_loading)):
                self._apply_once(patch)

    def _is_ready(self, target: str, torch_is_loading: bool) -> bool:
        return self._watch.is_imported(target) and not (torch_is_loading and target.partition(".")[0] in _TORCH_STACK)

    def _load_torch_npu(self) -> None:
        """torch does this itself, unless it is old or TORCH_DEVICE_BACKEND_AUTOLOAD=0."""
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

    def _apply_once(self, patch: Patch) -> None:
        edits = Edits()
        with self._lock:
            if self._states[patch.name][0] != "pending":
                return
            self._states[patch.name] = ("applied", None)
            self._applied.append(edits)
        module, _, function = patch.function.partition(":")
        try:
            getattr(importlib.import_module(f"npu_compat.{module}"), function)(edits)
        except Skip as reason:
            edits.undo()
            self._states[patch.name] = ("skipped", str(reason))
        except Conflict as error:
            self.stop(str(error))
            raise
        except Exception as error:
            edits.undo()
            self._states[patch.name] = ("failed", f"{type(error).__name__}: {error}")
            warnings.warn(
                f"npu_compat: the patch {patch.name!r} failed and is off ({type(error).__name__}: {error}). "
                f"This is lost: {patch.summary}",
                RuntimeWarning,
                stacklevel=1,
            )
        if not self.active:  # Another thread called deactivate() meanwhile.
            edits.undo()
