"""Under Ray Train's ``use_gpu``, shows each worker the other workers' cards."""

from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.processes.visible_devices import ASCEND, CUDA


def _sharing(original: Any, workers: Any, resource: str, variable: str) -> None:
    if variable == CUDA:
        # Ray has narrowed Ascend's variable to one card, and torch_npu reads only that variable.
        # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/train/v2/_internal/callbacks/accelerators.py#L77
        original(workers, resource, ASCEND)
    original(workers, resource, variable)


def share_cards(edits: Edits) -> None:
    from ray.train.v2._internal.callbacks import accelerators

    edits.wrap_with(accelerators, "_share_accelerator_ids", _sharing)


def share_cards_in_v1(edits: Edits) -> None:
    from ray.train._internal.backend_executor import BackendExecutor

    edits.wrap_with(BackendExecutor, "_share_resource_ids", _sharing)
