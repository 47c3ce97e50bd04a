"""The run report as a file. Without NPU_COMPAT_REPORT, the modules that write it are not loaded."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.core.settings import REPORT_FILE
from npu_compat.core.table import Conflict, Skip


def _require_variable() -> None:
    if not os.environ.get(REPORT_FILE):
        raise Skip(f"{REPORT_FILE} is not set")


def keep_in_file(edits: Edits, report: Callable[[], dict[str, Any]]) -> None:
    _require_variable()
    from npu_compat.diagnosis.report import files, recorder

    try:
        place = files.Place(os.environ[REPORT_FILE])
    except ValueError as error:
        raise Conflict(f"{REPORT_FILE}: {error}") from None
    for name, value in place.variables_for_children().items():
        edits.set_item(os.environ, name, value)
    recorder.Recorder(place, report).start(edits)


def count_torch_npu_fallbacks(edits: Edits) -> None:
    _require_variable()
    from npu_compat.diagnosis.report import operators

    operators.count_cpu_fallbacks(edits)
