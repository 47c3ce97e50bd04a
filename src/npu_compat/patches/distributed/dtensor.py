"""Dropout of a DTensor. torch_npu turns dropout into operators of its own, for which DTensor has no sharding rule."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from npu_compat.core.edits import Edits


def apply(edits: Edits) -> None:
    handlers = DTensor._op_dispatcher._custom_op_handlers
    edits.set_item(handlers, torch.ops.npu._npu_dropout.default, _dropout)
    edits.set_item(handlers, torch.ops.npu.npu_dropout_backward.default, _dropout_backward)


def _dropout(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """DTensor draws the mask itself, so that replicas get the same one and shards get different ones."""
    x, probability = args
    kept = torch.empty_like(x, dtype=torch.float32).uniform_() >= probability
    return _dropout_backward(operator, (x, kept, probability), kwargs), kept


def _dropout_backward(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    values, kept, probability = args
    return values * kept * (1 / (1 - probability) if probability < 1 else 0.0)  # type: ignore[no-any-return]
