"""The scaled causal softmax of [B * N, S, S] scores."""

import torch
from scaled_softmax_cuda import backward, of_visible
from torch import Tensor

__all__ = ["backward", "forward"]


def forward(input: Tensor, scale_factor: float | Tensor) -> Tensor:
    hidden = torch.ones(input.shape[-2:], dtype=torch.bool, device=input.device).triu_(1)
    return of_visible(input, hidden, scale_factor, -torch.inf)
