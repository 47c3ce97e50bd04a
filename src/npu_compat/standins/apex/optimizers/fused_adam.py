"""apex's Adam."""

from __future__ import annotations

from typing import Any

from npu_compat.standins import optimizers
from npu_compat.standins.absent import refuse_unless_default


class FusedAdam(optimizers.Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        refuse_unless_default("FusedAdam", master_weights=master_weights)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, adam_w_mode, set_grad_none, amsgrad, capturable, **defaults, weight_decay=weight_decay)
