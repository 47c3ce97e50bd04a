"""Ray Train's ``use_gpu``. Its "GPU" bundles and "nccl" translate like anyone's; its choice of card does not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_compat.core import callers
from npu_compat.core.edits import Edits
from npu_compat.processes.visible_devices import ASCEND, CUDA

# These make a worker's card the current one, and allow FSDP, only on CUDA.
_MODULES_THAT_NEED_CUDA = (
    "ray.train.torch.config",
    "ray.train.torch.train_loop_utils",
    "ray.train.v2.torch.train_loop_utils",
)


def select_each_workers_card(edits: Edits) -> None:
    for module in _MODULES_THAT_NEED_CUDA:
        edits.set_item(callers.IS_APPLICATION, module, True)


def _sharing(original: Any) -> Callable[..., None]:
    def share(workers: Any, resource: str, variable: str) -> None:
        if variable == CUDA:
            original(workers, resource, ASCEND)  # Ray has set it to one card, and it wins.
        original(workers, resource, variable)

    return share


def share_cards(edits: Edits) -> None:
    from ray.train.v2._internal.callbacks import accelerators

    edits.wrap(accelerators, "_share_accelerator_ids", _sharing)


def share_cards_in_first_version(edits: Edits) -> None:
    from ray.train._internal.backend_executor import BackendExecutor

    edits.wrap(BackendExecutor, "_share_resource_ids", _sharing)
