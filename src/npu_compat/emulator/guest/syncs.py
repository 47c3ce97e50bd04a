"""Which operator calls make the host wait for a value from the card."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

# These return a Python value, or a tensor whose shape depends on the data.
_ALWAYS = (
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim",
    "unique_consecutive",
)  # fmt: skip


def _on_card(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


def is_queued_copy(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return bool(args[0].is_cpu and kwargs.get("non_blocking") and args[0].is_pinned())


def waits(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name == "copy_":
        return args[0].is_cpu and args[0].numel() > 0 and not is_queued_copy(args, kwargs)
    if name == "index":
        return any(_on_card(index) and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if name == "repeat_interleave":
        return _on_card(args[:2][-1]) and kwargs.get("output_size") is None
    return name in _ALWAYS
