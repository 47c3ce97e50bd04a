"""Which operator calls make the host wait for a value from the card."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Rule = Callable[[Sequence[Any], Mapping[str, Any]], bool]

# These return a Python value, or a tensor whose shape depends on the data.
_ALWAYS = (
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim",
    "unique_consecutive",
)  # fmt: skip


def _on_card(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ALWAYS, lambda args, kwargs: True),
    "index": lambda args, kwargs: any(_on_card(i) and i.dtype in (torch.bool, torch.uint8) for i in args[1]),
    "repeat_interleave": lambda args, kwargs: _on_card(args[:2][-1]) and kwargs.get("output_size") is None,
}
