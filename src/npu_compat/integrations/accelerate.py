"""Lets accelerate's fp16 work with fused optimizers.

accelerate picks torch_npu's GradScaler, which passes a `grad_scaler` argument that torch's fused optimizers do not
take. Fused AdamW is Trainer's default, so ``fp16=True`` would fail at the first step.
https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/npu/amp/grad_scaler.py#L380
"""

import inspect
from typing import Any

from npu_compat.core.edits import Edits


def scale_fused_optimizers(edits: Edits) -> None:
    from torch_npu.npu.amp import GradScaler

    def unscaling_first(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        scales_itself = getattr(optimizer, "_step_supports_amp_scaling", False)
        if not scales_itself or "grad_scaler" in inspect.signature(optimizer.step).parameters:
            return original(scaler, optimizer, *args, **kwargs)
        optimizer._step_supports_amp_scaling = False  # The scaler then unscales the gradients itself.
        try:
            return original(scaler, optimizer, *args, **kwargs)
        finally:
            optimizer._step_supports_amp_scaling = scales_itself

    edits.wrap_with(GradScaler, "step", unscaling_first)
