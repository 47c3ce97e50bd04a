"""Names the visible-device list that hides every card. CANN's own error says only "invalid device ID"."""

from __future__ import annotations

import os
from typing import Any

import torch_npu

from npu_compat.core import hardware
from npu_compat.core.edits import Edits
from npu_compat.processes import derived
from npu_compat.processes.card_selection import selection_now
from npu_compat.processes.visible_devices import ASCEND, CUDA


def explain(edits: Edits) -> None:
    for name in ("_npu_init", "_npu_setDevice"):
        edits.wrap_with(torch_npu._C, name, _naming_the_list)


def _naming_the_list(original: Any, *args: Any) -> Any:
    try:
        return original(*args)
    except RuntimeError as error:
        variable = ASCEND if derived.chosen_by_user(ASCEND) else CUDA
        if variable in os.environ and not hardware.card_has_started() and not (chosen := selection_now()).ids:
            cause = chosen.error or f"{variable}={os.environ[variable]} hides every card."
            raise RuntimeError(f"No CUDA GPUs are available: {cause}") from error
        raise
