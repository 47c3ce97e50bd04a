"""Tells tensors on a card from the rest."""

import torch


def on_card(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"
