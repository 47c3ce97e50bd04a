"""Frames that were asked for on a GPU."""

from __future__ import annotations

from typing import Any

from npu_compat.core import routes


def card_for(device: Any) -> Any:
    """The card that decoded frames are to be moved to, or None for the CPU."""
    import torch

    device = torch.device(device)
    if device.type == "cpu":
        return None
    if device.type not in ("cuda", "npu"):
        raise RuntimeError(f"Unsupported device: {device}. Video is decoded for 'cpu', 'cuda' and 'npu'.")
    card = torch.empty(0, device=torch.device("npu", device.index)).device
    routes.fallback("cpu", "video decoding", "video is decoded on the CPU, and the frames are then moved to the card.")
    return card
