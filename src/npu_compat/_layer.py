"""Switches the layer on and off, and says what it did."""

from __future__ import annotations

import warnings
from typing import Any

from npu_compat import catalog
from npu_compat.core import callers, hardware, installed, routes, settings
from npu_compat.core.edits import Edits
from npu_compat.core.import_watch import is_installed
from npu_compat.core.table import PatchTable
from npu_compat.core.versions import refusal_of_torch

_STATUS_VERSION = 1
_REPORT_VERSION = 1

_table = PatchTable(catalog.PATCHES)


def activate() -> None:
    """Switch the layer on. The import does this; calling it again changes nothing.

    Without an Ascend card it does nothing, or raises RuntimeError under ``NPU_COMPAT_REQUIRE=1``.
    """
    if _table.active:
        return
    if not settings.enabled():
        _table.stay_off("NPU_COMPAT=0")
        return
    disabled = settings.disabled_patches()
    if unknown := sorted(disabled - _table.names):
        raise ValueError(
            f"NPU_COMPAT_DISABLE names no such patch: {', '.join(unknown)}. "
            f"The patches are: {', '.join(sorted(_table.names))}."
        )
    has_card = hardware.has_card()
    if not has_card:
        reason = hardware.NO_CARD
    elif not is_installed("torch_npu"):
        reason = hardware.MISSING_TORCH_NPU
    elif refusal := refusal_of_torch(installed.torch_version()):
        reason = refusal
    else:
        callers.configure()
        _table.start(disabled)
        return
    _table.stay_off(reason)
    if settings.card_required():
        raise RuntimeError(f"NPU_COMPAT_REQUIRE=1, but {reason}")
    if has_card:
        warnings.warn(f"npu_compat is off: {reason}", RuntimeWarning, stacklevel=2)


def deactivate() -> None:
    """Undo every patch. Child processes started afterwards no longer get the layer."""
    _table.stop("deactivate() was called")


def status() -> dict[str, Any]:
    """Whether the layer is on, why not, and the state of each patch. Fit for ``json.dumps``."""
    return {
        "version": _STATUS_VERSION,
        "active": _table.active,
        "reason": _table.reason,
        "emulated": hardware.is_emulated(),
        "patches": _table.describe(),
    }


def report() -> dict[str, Any]:
    """``status()``, with the attention routes and the fallbacks of this process so far."""
    return {**status(), "version": _REPORT_VERSION, **routes.snapshot()}


def keep_report_file(edits: Edits) -> None:
    """The one patch that needs the whole table, and so stands above it."""
    from npu_compat.diagnosis.report import keep_in_file

    keep_in_file(edits, report)
