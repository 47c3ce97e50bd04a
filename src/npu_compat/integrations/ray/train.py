"""Under Ray Train's ``use_gpu``, sets each worker's current card, and shows it the other workers' cards."""

from collections.abc import Callable
from typing import Any

from npu_compat.core import callers
from npu_compat.core.edits import Edits
from npu_compat.processes.visible_devices import ASCEND, CUDA

# These modules call set_device and allow FSDP only if CUDA is available, so they are answered as application code.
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
            # Ray has narrowed Ascend's variable to one card, and torch_npu reads only that variable.
            original(workers, resource, ASCEND)
        original(workers, resource, variable)

    return share


def share_cards(edits: Edits) -> None:
    from ray.train.v2._internal.callbacks import accelerators

    edits.wrap(accelerators, "_share_accelerator_ids", _sharing)


def share_cards_in_v1(edits: Edits) -> None:
    from ray.train._internal.backend_executor import BackendExecutor

    edits.wrap(BackendExecutor, "_share_resource_ids", _sharing)
