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

    def with_cuda_variable(original: Any) -> Callable[..., list[str]]:
        # The launcher reads its cards from the variable named here, and sets that variable for the ranks.
        # A CUDA script uses CUDA_VISIBLE_DEVICES for both, unless the user has set Ascend's variable.
        # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/launcher/runner.py#L449
        return lambda accelerator: original(accelerator) if derived.chosen_by_user(ASCEND) else [CUDA]

    def with_our_variables(original: Any) -> Callable[..., list[str]]:
        # The launcher passes a variable to other machines only if its name starts with one of these prefixes.
        # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/launcher/runner.py#L598
        prefixes = ["NPU_COMPAT", startup.CHILDREN_VARIABLE, startup.PYTHON_VARIABLE, "NCCL", "PYTORCH_NPU"]
        return lambda accelerator: [*original(accelerator), *prefixes]

    edits.wrap(NPU_Accelerator, "visible_devices_envs", with_cuda_variable)
    edits.wrap(NPU_Accelerator, "export_envs", with_our_variables)


def choose_accelerator(edits: Edits) -> None:
    if os.environ.get("DS_ACCELERATOR") != "cuda":
        raise Skip("DS_ACCELERATOR is not cuda")
    edits.set_item(os.environ, "DS_ACCELERATOR", "npu")
    why = "DS_ACCELERATOR=cuda is read as npu: DeepSpeed's CUDA kernels cannot run."
    routes.fallback("changed", "DS_ACCELERATOR", why)
