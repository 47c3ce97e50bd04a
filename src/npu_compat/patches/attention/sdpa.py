"""Stands in front of torch_npu's ``scaled_dot_product_attention``, and passes on the calls that it fuses rightly.

This happens in the dispatcher, so the function stays torch's own for TorchScript, tracers and ``__torch_function__``,
and calls from C++ arrive too.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.core.versions import release_of
from npu_compat.patches.attention import sdpa_native
from npu_compat.patches.attention.sdpa_native import OPERATOR
from npu_compat.torch_internals import modes, registry
from npu_compat.torch_internals.cards import on_card

_TORCH_RING = "torch.distributed.tensor.experimental._context_parallel._attention"
_AUTOCAST = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, registry.AUTOCAST))


def apply(edits: Edits) -> None:
    registry.add_kernel(edits, OPERATOR, registry.AUTOCAST, _under_autocast, replaces=True)
    registry.add_kernel(edits, OPERATOR, registry.AUTOGRAD, attend, replaces=True)
    # Inference mode skips autograd's key. The device's key must keep torch_npu's kernel, which `sdpa_native` calls.
    registry.wrap_key(edits, OPERATOR, registry.BACKEND_SELECT, lambda _, /, *args, **kwargs: attend(*args, **kwargs))


def serve_sharded_inference(edits: Edits) -> None:
    """In inference mode DTensor gets the call before any kernel, and would expand it with only its local mask."""
    from torch.distributed.tensor import DTensor

    def handler(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (attend if on_card(args[0]) else operator.decompose)(*args, **kwargs)

    edits.set_item(DTensor._op_dispatcher._custom_op_handlers, OPERATOR, handler)
    if release_of(torch.__version__) == (2, 8):  # Compat: torch < 2.9. It expands the call before any handler.

        def handler_first(dispatch: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return (handler if operator is OPERATOR else dispatch)(operator, args, kwargs)

        edits.wrap_with(DTensor._op_dispatcher, "dispatch", handler_first)
    # torch 2.10's context_parallel goes back to the table that it saw at import, which torch_npu has since replaced.
    # https://github.com/pytorch/pytorch/blob/v2.10.0/torch/distributed/tensor/experimental/_context_parallel/_attention.py#L936
    earlier = getattr(sys.modules.get(_TORCH_RING), "exitsing_custom_ops", None)
    if earlier is not None:
        edits.set_item(earlier, OPERATOR, handler)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    is_plain = mask is None and type(q) is Tensor and dropout < 1 and not modes.is_transformed()
    if is_plain and sdpa_native.fits(q, k, v) and not sdpa_native.wants_math(q, k, v):
        return sdpa_native.attend(q, k, v, None, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)
    from npu_compat.patches.attention import sdpa_routes

    return sdpa_routes.attend(q, k, v, mask, dropout, is_causal, scale)


def _under_autocast(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *rest: Any, **options: Any) -> Tensor:
    """Casts as torch_npu does, except that the layers which share a mask also share its cast, and so its one read."""
    dtype = torch.get_autocast_dtype("npu")
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        q, k, v = (tensor.to(dtype) if _is_cast(tensor, dtype) else tensor for tensor in (q, k, v))
        if mask is not None and _is_cast(mask, dtype):
            from npu_compat.patches.attention import sdpa_routes

            mask = sdpa_routes.cast_once(mask, dtype)
        return OPERATOR(q, k, v, mask, *rest, **options)


def _is_cast(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point() and on_card(tensor)
