"""Transformer Engine's Adam."""

from __future__ import annotations

from typing import Any

import torch

from npu_compat.standins import optimizers
from npu_compat.standins.absent import refusal


class FusedAdam(optimizers.Adam):
    _has_state_without_gradient = True  # Megatron's checkpoints expect it.

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        # Transformer Engine keeps a scale beside each float16 or FP8 state.
        if not {exp_avg_dtype, exp_avg_sq_dtype} <= {torch.float32, torch.bfloat16}:
            raise refusal(
                "an exp_avg_dtype or exp_avg_sq_dtype of float16 or FP8", "--exp-avg-dtype and --exp-avg-sq-dtype"
            )
        if master_weights and master_weight_dtype != torch.float32:
            raise refusal("a master_weight_dtype other than float32", "--main-params-dtype")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        to_none = set_grad_none is not False
        super().__init__(params, adam_w_mode, to_none, amsgrad, capturable, **defaults, weight_decay=weight_decay)
        self.master_weights, self.use_decoupled_grad = master_weights, use_decoupled_grad
        self.exp_avg_dtype, self.exp_avg_sq_dtype = exp_avg_dtype, exp_avg_sq_dtype
        self.store_param_remainders = store_param_remainders and master_weights
