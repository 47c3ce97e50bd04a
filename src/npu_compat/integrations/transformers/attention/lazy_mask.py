"""A 4-D attention mask that takes no memory unless the model computes with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_compat.integrations.transformers.attention.mask_request import MaskRequest
from npu_compat.torch_internals import capture, torch_private

_ABOUT_THE_TENSOR = frozenset(
    {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "nelement", "element_size"}
    | {"is_floating_point", "is_complex", "is_inference", "get_device", "requires_grad_"}
    | {"stride", "storage_offset", "is_contiguous", "untyped_storage", "_is_view", "is_conj", "is_neg"}
)


class LazyMask(torch.Tensor):
    """Our attention takes its `MaskRequest`. Any other code sees eager attention's additive mask, built on first use.

    Being a 4-D tensor, it passes through models and `generate` as a mask that is already prepared.
    """

    request: MaskRequest
    _dense: torch.Tensor | None

    @staticmethod
    def of(request: MaskRequest, like: torch.Tensor | None = None) -> LazyMask:
        dtype, device = (request.dtype, request.device) if like is None else (like.dtype, like.device)
        batch, queries, keys = request.shape
        # The placeholder is NaN, so code that bypasses this class fails visibly.
        placeholder = torch.full((1,), torch.nan, dtype=dtype, device=device).expand(batch, 1, queries, keys)
        mask = torch_private.as_subclass(LazyMask, placeholder)
        mask.request, mask._dense = request, None
        return mask

    @property
    def is_unchanged(self) -> bool:
        """Whether the request still says what the mask holds, which a model may edit in place."""
        return self._dense is None or torch_private.write_count(self._dense) == self._writes_when_built

    def dense(self) -> torch.Tensor:
        if self._dense is None:
            with capture.filling_a_cache():
                hidden = ~self.request.visible().to(self.device)
                zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
                self._dense = zeros.masked_fill(hidden, torch.finfo(self.dtype).min)
            self._writes_when_built = torch_private.write_count(self._dense)
        return self._dense

    # What generate, checkpointing, FSDP and device maps do to a mask on its way to a layer.

    def contiguous(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self

    def detach(self) -> torch.Tensor:
        return self

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        here = torch.empty(0, dtype=self.dtype, device=self.device)
        there = here.to(*args, **kwargs)
        if there is here:
            return self
        if self.is_unchanged and there.is_floating_point() and there.device.type == here.device.type:
            return LazyMask.of(self.request, there)
        return self.dense().to(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", None) in _ABOUT_THE_TENSOR:
            with torch_private.subclasses_as_plain_tensors():
                answer = func(*args, **(kwargs or {}))
            if isinstance(answer, LazyMask) or not isinstance(answer, torch.Tensor):
                return answer
        args, kwargs = torch_private.tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))
