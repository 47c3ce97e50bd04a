"""Makes DeepSpeed's launcher and its choice of accelerator follow a script's CUDA settings."""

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
        # The launcher takes its cards from this variable and rewrites it for the ranks. CUDA scripts read CUDA's name.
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
    why = "DS_ACCELERATOR=cuda is read as npu: DeepSpeed's CUDA kernels cannot run."
    routes.fallback("changed", "DS_ACCELERATOR", why)
