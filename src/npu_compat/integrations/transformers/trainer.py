"""Patches transformers' Trainer where its Ascend path differs from what a CUDA script expects."""

import os
from typing import Any

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.processes import derived, variables


def accept_tf32(edits: Edits) -> None:
    """transformers refuses ``tf32=True`` without an Ampere GPU, although the setting only permits less precision."""
    # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/training_args.py#L1682
    from transformers import training_args

    edits.wrap(training_args, "is_torch_tf32_available", lambda original: lambda: True)


def announce_one_card(edits: Edits) -> None:
    import torch
    from transformers.trainer import Trainer

    def announcing(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        alone = trainer.args.device.type == "npu" and trainer.args.parallel_mode.value == "not_parallel"
        if alone and not trainer.is_model_parallel and (count := torch.npu.device_count()) > 1:  # type: ignore[attr-defined]
            why = (
                f"Trainer uses one of the {count} cards. On CUDA it would use all, with a batch {count} times as "
                f"large. For that, start the script with `torchrun --nproc-per-node={count}`."
            )
            routes.fallback("costly", "Trainer without a launcher", why)
        return original(trainer, *args, **kwargs)

    edits.wrap_with(Trainer, "train", announcing)


def forget_tensorflow(edits: Edits) -> None:
    """A transformers that was imported before the layer set USE_TF=0 has found TensorFlow, and would load it later."""
    from transformers.utils import import_utils

    if not getattr(import_utils, "_tf_available", False):
        raise Skip("transformers does not use TensorFlow")
    if os.environ.get("USE_TF") != "0" or derived.chosen_by_user("USE_TF") or variables.tensorflow_is_wanted():
        raise Skip("TensorFlow was asked for, or is loaded already")
    edits.set(import_utils, "_tf_available", False)
