"""flex_attention inside one compiled graph, where it stands as torch's higher-order operator.

A backend that has no kernel of its own for that operator calls it at run time, and torch's version builds the score
matrix. These kernels take its place for the NPU.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.nn.attention import flex_attention as upstream

from npu_compat.core.edits import Edits
from npu_compat.patches.attention.aten_operators import as_python_code

_BLOCK_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
# Compat: torch < 2.6. Its BlockMask keeps no lengths, and captured tensors get no gradients.
MASKS_HAVE_LENGTHS = "seq_lengths" in inspect.signature(upstream.BlockMask.from_kv_blocks).parameters
_LOG2_E = 1 / math.log(2)  # The operator counts its statistics in base 2.


def register(edits: Edits) -> None:
    for operator, kernel in ((flex_attention, _forward), (flex_attention_backward, _backward)):
        edits.on_undo(operator._dispatch_cache.clear)
        edits.set_item(operator.py_kernels, torch._C.DispatchKey.PrivateUse1, kernel)
        operator._dispatch_cache.clear()


def _attend(
    inputs: Sequence[Tensor],
    score_mod: Callable[..., Tensor],
    blocks: tuple[Any, ...],
    scale: float,
    score_buffers: Sequence[Any],
    mask_buffers: Sequence[Any],
    with_top: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`blocks` is ``BlockMask.as_tuple()``. Tracing has made the captured tensors the functions' last arguments."""
    from npu_compat.patches.attention import flex_routes

    block_mask = SimpleNamespace(
        **dict(zip(_BLOCK_LISTS, blocks[2:] if MASKS_HAVE_LENGTHS else blocks, strict=False)),
        BLOCK_SIZE=blocks[-3:-1],
        mask_mod=lambda *indices: blocks[-1](*indices, *mask_buffers),
    )
    q, k, v = inputs
    out, lse, top = flex_routes.attend(
        q, k, v, lambda *scalars: score_mod(*scalars, *score_buffers), block_mask, scale, True, True, with_top
    )
    return out, lse * _LOG2_E, top * _LOG2_E if with_top else None


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    blocks: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    with as_python_code():
        with_top = bool(options.get("OUTPUT_MAX"))
        out, lse, top = _attend((q, k, v), score_mod, blocks, scale, score_buffers, mask_buffers, with_top)
    lse = lse.contiguous()
    # The third result came with AuxRequest. Nobody reads it unless OUTPUT_MAX is set.
    return (out, lse, torch.zeros_like(lse) if top is None else top)[: 3 if hasattr(upstream, "AuxRequest") else 2]


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    out_grad: Tensor | None,
    lse_grad: Tensor | None,
    score_mod: Callable[..., Tensor],
    joint_graph: Any,
    blocks: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Any, ...]:
    """Runs the forward pass again, under autograd."""
    given = [q, k, v, *score_buffers]
    is_leaf = [isinstance(each, Tensor) and each.is_floating_point() for each in given]
    with as_python_code(), torch.enable_grad():
        copies = [each.detach().requires_grad_() if leaf else each for each, leaf in zip(given, is_leaf, strict=True)]
        results = _attend(copies[:3], score_mod, blocks, scale, copies[3:], mask_buffers)
        used = [(result, grad) for result, grad in zip(results, (out_grad, lse_grad), strict=False) if grad is not None]
        outputs, grads = zip(*used, strict=True)
        leaves = [each for each, leaf in zip(copies, is_leaf, strict=True) if leaf]
        shares = iter(torch.autograd.grad(outputs, leaves, grads, materialize_grads=True))
    # The compiler expects each gradient to lie in memory as its tensor does.
    gradients = [
        torch.empty_like(each).copy_(next(shares)) if leaf else None for each, leaf in zip(given, is_leaf, strict=True)
    ]
    return (*gradients[:3], tuple(gradients[3:])) if MASKS_HAVE_LENGTHS else tuple(gradients[:3])
