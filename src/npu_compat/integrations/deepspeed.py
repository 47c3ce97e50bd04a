"""DeepSpeed's own handling of cards."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.processes import derived, startup
from npu_compat.processes.visible_devices import ASCEND, CUDA


def steer_launcher(edits: Edits) -> None:
    from deepspeed.accelerator.npu_accelerator import NPU_Accelerator

    def naming(original: Any) -> Callable[..., list[str]]:
        # The launcher reads this variable, deletes it and writes it anew for the ranks, whose scripts read CUDA's.
        return lambda accelerator: original(accelerator) if derived.chosen_by_user(ASCEND) else [CUDA]

    def exporting(original: Any) -> Callable[..., list[str]]:
        prefixes = ["NPU_COMPAT", startup.CHILDREN_VARIABLE, startup.PYTHON_VARIABLE, "NCCL", "PYTORCH_NPU"]
        return lambda accelerator: [*original(accelerator), *prefixes]

    edits.wrap(NPU_Accelerator, "visible_devices_envs", naming)
    edits.wrap(NPU_Accelerator, "export_envs", exporting)


def choose_accelerator(edits: Edits) -> None:
    if os.environ.get("DS_ACCELERATOR") != "cuda":
        raise Skip("DS_ACCELERATOR is not cuda")
    edits.set_item(os.environ, "DS_ACCELERATOR", "npu")
    routes.fallback(
        "changed", "DS_ACCELERATOR", "DS_ACCELERATOR=cuda is read as npu: DeepSpeed's CUDA kernels cannot run."
    )
