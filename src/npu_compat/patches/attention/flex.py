"""``flex_attention`` and ``create_block_mask`` on the NPU, in memory linear in length, compiled or not."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as upstream

from npu_compat.attention.tracing import is_tracing_one_graph, never_traced
from npu_compat.core.edits import Edits
from npu_compat.patches.attention import flex_graphs
from npu_compat.torch_internals.cards import on_card


def apply(edits: Edits) -> None:
    edits.wrap(upstream, "flex_attention", _flex_attention)
    edits.wrap(upstream, "create_block_mask", _create_block_mask)
    if hasattr(upstream, "_validate_device"):  # Compat: torch < 2.6. It does not check the device.
        edits.wrap(upstream, "_validate_device", _accepting_the_card)
    edits.wrap(upstream, "_dense_to_ordered", _sorting_floats)
    flex_graphs.register(edits)


def _accepting_the_card(original: Callable[..., None]) -> Callable[..., None]:
    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        if not on_card(query):
            original(query, key, value)

    return validate_device


def _sorting_floats(original: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """torch lists the visible blocks by sorting integers, which the card does on its slow AI CPU, with a warning."""
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/attention/flex_attention.py#L428

    def dense_to_ordered(dense_mask: Tensor) -> Any:
        if not on_card(dense_mask):
            return original(dense_mask)
        order = dense_mask.float().argsort(dim=-1, descending=True, stable=True)
        return dense_mask.sum(-1).int().contiguous(), order.int().contiguous()

    return dense_to_ordered


def _flex_attention(original: Callable[..., Any]) -> Callable[..., Any]:
    def flex_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_tracing_one_graph():
            return original(query, key, value, *args, **kwargs)
        is_ours = type(query) in (Tensor, torch.nn.Parameter) and on_card(query)
        return (_attend if is_ours else original)(query, key, value, *args, **kwargs)

    return flex_attention


@never_traced
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    from npu_compat.patches.attention import flex_routes

    if return_lse and return_aux is not None:
        raise ValueError("pass either return_lse or return_aux, not both")
    with_lse, with_top = return_lse or bool(return_aux and return_aux.lse), bool(return_aux and return_aux.max_scores)
    out, lse, top = flex_routes.attend(query, key, value, score_mod, block_mask, scale, enable_gqa, with_lse, with_top)
    if return_aux is not None:
        return out, upstream.AuxOutput(lse if with_lse else None, top if with_top else None)
    return (out, lse) if return_lse else out


def _create_block_mask(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def create_block_mask(*args: Any, **kwargs: Any) -> Any:
        return (original if is_tracing_one_graph() else in_stripes)(*args, **kwargs)

    @never_traced
    def in_stripes(*args: Any, **kwargs: Any) -> Any:
        from npu_compat.patches.attention import flex_masks

        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        device = torch.empty(0, device="npu" if given["device"] is None else given["device"]).device
        if device.type != "npu" or given.get("compute_dq_write_order") or not (given["Q_LEN"] and given["KV_LEN"]):
            return original(*args, **kwargs)
        size = given["BLOCK_SIZE"]
        height, width = (size, size) if isinstance(size, int) else size
        leading, lengths = (given["B"] or 1, given["H"] or 1), (given["Q_LEN"], given["KV_LEN"])
        partial, full = flex_masks.blocks_under(given["mask_mod"], leading, lengths, height, width, device)
        kinds = (partial, full) if given.get("separate_full_blocks", True) else (partial | full,)
        lists: list[Any] = [each for blocks in kinds for each in upstream._dense_to_ordered(blocks)]
        options = {"BLOCK_SIZE": (height, width), "mask_mod": given["mask_mod"]}
        if flex_graphs.MASKS_HAVE_LENGTHS:
            options["seq_lengths"] = lengths
        return upstream.BlockMask.from_kv_blocks(*lists, **options)

    return create_block_mask
