"""Dense masks and biases that a caller or a model built itself."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.integrations.transformers.attention import snapshots

# No score makes up for a bias as low as this. In float16 it is half the lowest value.
_HIDES = -1e8


def whole(mask: Tensor, keys: int, layer: object) -> Tensor:
    """Such a mask is the whole pattern, as in eager attention, which also cuts it to the keys."""
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(
            f"a {mask.ndim}-D attention_mask must be bool (True where visible) or additive floats, not {mask.dtype}"
        )
    if mask.is_floating_point() and not mask.requires_grad:
        visible = snapshots.once(mask, layer, _as_booleans)
        mask = mask if visible is None else visible
    return mask[..., :keys]


def _as_booleans(mask: Tensor) -> Tensor | None:
    """None if the mask does more than hide. The fused operator takes only booleans."""
    with torch.inference_mode(False):
        visible = mask == 0
    return visible if (visible | (mask <= max(_HIDES, torch.finfo(mask.dtype).min / 2))).all() else None


def within(mask: Tensor, visible: Tensor) -> Tensor:
    return mask & visible if mask.dtype == torch.bool else with_bias(visible, mask, mask.dtype)


def with_bias(mask: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.where(mask, mask.new_zeros((), dtype=dtype) if bias is None else bias, -torch.inf)
    return mask if bias is None else mask + bias
