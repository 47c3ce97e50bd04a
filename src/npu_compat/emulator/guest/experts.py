"""The grouped matmul, permute and unpermute operators of mixture-of-experts layers, unquantised.

The limits are those of op-plugin's manuals, and of each operator's source in CANN's ops-transformer. A call outside
them raises, and what a kernel leaves unwritten is NaN.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from . import internals

_FLOATS = (torch.half, torch.bfloat16, torch.float)
_MAX_TENSORS, _MAX_GROUPS, _INNER_LIMIT = 128, 1024, 65536
_MAX_TOP_K, _INDEX_LIMIT = 512, 2**24 - 1
_NO_GROUPS, _GROUPS_OF_ROWS, _GROUPS_OF_K = -1, 0, 2


def _require(holds: object, operator: str, message: str) -> None:
    if not holds:
        raise RuntimeError(f"npu_{operator}: {message}")


def _check(holds: object, message: str) -> None:
    _require(holds, "grouped_matmul", message)


def _is_transposed(matrix: Tensor) -> bool:
    """CANN's IsTransposeLastTwoDims. Any other matrix that is not contiguous is copied first."""
    return matrix.stride(-2) == 1 and matrix.stride(-1) == matrix.shape[-2] and matrix.shape[-2:] != (1, 1)


def _ends(group_list: Tensor | Sequence[int] | None, holds_counts: bool) -> list[int]:
    _check(group_list is not None, "group_list is required in this case")
    if isinstance(group_list, Tensor):
        _check(group_list.dtype == torch.long and group_list.dim() == 1, "group_list is a one-dimensional int64 tensor")
        group_list = group_list.tolist()
    ends = list(itertools.accumulate(group_list or ()) if holds_counts else group_list or ())
    _check(0 < len(ends) <= _MAX_GROUPS, f"group_list has 1 to {_MAX_GROUPS} entries")
    _check(not holds_counts or len(ends) > 1, "a group_list of counts cannot have a length of 1")
    _check([0, *ends] == sorted([0, *ends]), "no group has a negative size")
    return ends


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _check(x.shape[-1] == weight.shape[0], f"the K of x {list(x.shape)} and weight {list(weight.shape)} differ")
    return (x.float() @ weight.float() + (0 if bias is None else bias.float())).to(x.dtype)


def _check_operands(x: Sequence[Tensor], weight: Sequence[Tensor], bias: Sequence[Tensor], group_type: int) -> None:
    _check(0 < len(x) <= _MAX_TENSORS and 0 < len(weight) <= _MAX_TENSORS, f"a list has 1 to {_MAX_TENSORS} tensors")
    dtype = x[0].dtype
    if dtype in (torch.int8, torch.int) or weight[0].dtype in (torch.int8, torch.int):
        raise NotImplementedError("npu_grouped_matmul is not emulated for quantised operands")
    _check(dtype in _FLOATS and all(t.dtype == dtype for t in (*x, *weight)), "x and weight share fp16, bf16 or fp32")
    _check(dtype != torch.float or len(x) == len(weight) == 1, "float32 takes a single x and a single weight")
    _check(all(t.dtype == (dtype if dtype == torch.half else torch.float) for t in bias), "bias has the wrong dtype")
    _check(not bias or len(bias) == len(weight), "bias and weight are lists of one length")
    _check(all(t.dim() >= 2 for t in (*x, *weight)), "x and weight have at least two dimensions")
    inner = max(t.shape[-2 if _is_transposed(t) else -1] for t in (*x, *weight))
    _check(inner < _INNER_LIMIT, f"the inner axis of each matrix is below {_INNER_LIMIT}")
    _check(len({_is_transposed(t) for t in weight}) == 1, "the weights are all transposed, or none is")
    if group_type == _GROUPS_OF_K:
        _check(_is_transposed(x[0]) or x[0].numel() <= 1, "when group_type is 2, x must be transposed")
        _check(not bias and not _is_transposed(weight[0]), "group_type 2 takes no bias and no transposed weight")
    else:
        _check(not any(map(_is_transposed, x)), "x must not be transposed")


def grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    output_dtype: Any = None,
    tuning_config: Any = None,
    **quantisation: Any,
) -> list[Tensor]:
    if given := [name for name, value in quantisation.items() if value]:
        raise NotImplementedError(f"npu_grouped_matmul is not emulated with {given[0]}")
    _check(group_type is not None or isinstance(group_list, list), "Requires manual passing group_type")
    group_type = _GROUPS_OF_ROWS if group_type is None else group_type
    _check(group_type in (_NO_GROUPS, _GROUPS_OF_ROWS, _GROUPS_OF_K), "The group type must be -1, 0 or 2")
    _check(split_item in (None, 0, 1, 2, 3) and group_list_type in (None, 0, 1), "bad split_item or group_list_type")
    _check_operands(x, weight, bias or (), group_type)
    _check(not isinstance(output_dtype, torch.dtype) or output_dtype == x[0].dtype, "the result has the dtype of x")
    is_joined = split_item in (2, 3)
    biases: Sequence[Any] = bias or [None for _ in weight]

    if len(x) > 1 or group_type == _NO_GROUPS:
        _check(len(x) == len(weight) and group_type != _GROUPS_OF_K, "each x takes one weight")
        _check(group_type != _NO_GROUPS or (group_list is None and not is_joined), "group_type -1 splits nothing")
        products = [_product(*each) for each in zip(x, weight, biases, strict=True)]
        return [torch.cat(products)] if is_joined else products

    [rows], ends = x, _ends(group_list, group_list_type == 1)
    groups = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
    _check(rows.dim() == 2 and ends[-1] <= rows.shape[group_type == _GROUPS_OF_K], "the groups end inside x")
    if group_type == _GROUPS_OF_K:
        _check(rows.shape[1], "group_type 2 takes no K of 0")
        _check(is_joined and len(weight) == 1 and weight[0].dim() == 2, "group_type 2 takes one 2-D weight")
        _check(rows.shape[1] == len(weight[0]), "the K of x and weight differ")
        # Only newer releases of CANN are known to write the product of an empty group.
        is_empty = torch.tensor([group.start == group.stop for group in groups])
        stacked = torch.stack([_product(rows[:, group], weight[0][group]) for group in groups])
        return [stacked.masked_fill(is_empty[:, None, None], torch.nan)]
    if len(weight) == 1:  # Only this form may leave rows unused, by aclnnGroupedMatmulV4's manual.
        _check(weight[0].dim() == 3 and is_joined, "a single weight has three dimensions, and a single result")
        weight = weight[0].unbind()
        biases = bias[0].unbind() if bias else [None for _ in weight]
    else:
        _check(all(t.dim() == 2 for t in weight), "the weights of a list have two dimensions")
        is_rehearsal = torch_npu.npu.is_current_stream_capturing()  # Then group_list has no values yet.
        _check(ends[-1] == len(rows) or is_rehearsal, "with a list of weights, the groups cover every row")
    _check(len(groups) == len(weight), f"group_list has {len(groups)} groups for {len(weight)} weights")
    products = [_product(rows[group], *each) for group, *each in zip(groups, weight, biases, strict=True)]
    unused = rows.new_full((len(rows) - ends[-1], weight[0].shape[1]), torch.nan)
    return [torch.cat([*products, unused])] if is_joined else products


def _check_order(operator: str, rows: Tensor, order: Tensor, padded_mode: bool) -> None:
    _require(not padded_mode, operator, "padded_mode must be False")
    _require(rows.dim() == 2 and rows.dtype in _FLOATS, operator, "the tokens are a matrix of fp16, bf16 or fp32")
    _require(len(order) or not operator.endswith("_grad"), operator, "a backward pass takes at least one token")
    _require(order.dim() == 1 and order.dtype == torch.int, operator, "sorted_indices is one-dimensional int32")


def _gathered(rows: Tensor, order: Tensor, top_k: int) -> Tensor:
    """[T, k, H] in float32. A token that permute has dropped gives zeros."""
    padded = torch.cat([rows.float(), rows.new_zeros(1, rows.shape[1], dtype=torch.float)])
    return padded[order.clamp(max=len(rows))].view(len(order) // top_k, top_k, rows.shape[1])


def permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    name, top_k = "moe_token_permute", 1 if indices.dim() == 1 else indices.shape[-1]
    _require(not padded_mode, name, "padded_mode must be False")
    _require(tokens.dim() == 2 and tokens.dtype in (*_FLOATS, torch.int8), name, "tokens is a matrix of floats or int8")
    _require(indices.dtype in (torch.int, torch.long), name, "indices is int32 or int64")
    _require(indices.dim() in (1, 2) and len(indices) == len(tokens), name, "indices has one row for each token")
    _require(0 < top_k <= _MAX_TOP_K and indices.numel() < _INDEX_LIMIT, name, "there are too many indices")
    _require(((indices >= 0) & (indices < _INDEX_LIMIT)).all(), name, f"an index is from 0 to {_INDEX_LIMIT - 1}")
    sources = indices.flatten().argsort(stable=True)
    return tokens[sources[: num_out_tokens or None] // top_k], sources.argsort().int()


def permute_grad_v2(
    gradient: Tensor, order: Tensor, tokens: int, dtype: torch.dtype, top_k: int, padded_mode: bool = False
) -> Tensor:
    _check_order("moe_token_permute_grad", gradient, order, padded_mode)
    return _gathered(gradient, order, top_k).sum(1).to(dtype)


def permute_grad(tokens: Tensor, gradient: Tensor, indices: Tensor, order: Tensor, padded_mode: bool = False) -> Tensor:
    top_k = 1 if indices.dim() == 1 else indices.shape[1]
    return permute_grad_v2(gradient, order, len(tokens), tokens.dtype, top_k, padded_mode)


def unpermute(
    rows: Tensor, order: Tensor, probs: Tensor | None = None, padded_mode: bool = False, restore_shape: Any = None
) -> Tensor:
    name = "moe_token_unpermute"
    _check_order(name, rows, order, padded_mode)
    if probs is None:
        return _gathered(rows, order, 1)[:, 0].to(rows.dtype)
    fits = probs.dim() == 2 and probs.numel() == len(order) and probs.shape[1] <= _MAX_TOP_K
    _require(fits and probs.dtype in _FLOATS, name, "probs is [tokens, top_k], with one float for each index")
    return (_gathered(rows, order, probs.shape[1]) * probs[..., None]).sum(1).to(rows.dtype)


def _unpermute_and_save(rows: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return unpermute(rows, *arguments), rows


def unpermute_grad_v2(
    gradient: Tensor,
    order: Tensor,
    count: int,
    dtype: torch.dtype,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Any = None,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _check_order("moe_token_unpermute_grad", gradient, order, padded_mode)
    of_rows = gradient.new_full((count + 1, gradient.shape[1]), torch.nan, dtype=dtype)
    shares = gradient if probs is None else (gradient.float()[:, None] * probs[..., None]).flatten(0, 1)
    of_rows[order.clamp(max=count)] = shares.to(dtype)
    if probs is None or rows is None:
        return of_rows[:count], gradient.new_zeros(())
    return of_rows[:count], (_gathered(rows, order, probs.shape[1]) * gradient[:, None]).sum(-1).to(probs.dtype)


def unpermute_grad(
    rows: Tensor,
    gradient: Tensor,
    order: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Any = None,
) -> tuple[Tensor, Tensor]:
    # op-plugin 7.2.0 gives the gradient of probs the dtype of the rows. 7.3.0 mends that, and adds attention sinks.
    is_mended = "sink" in str(internals.schema(internals.find_operator("npu::npu_fusion_attention")))
    fits = is_mended or probs is None or probs.dtype == gradient.dtype
    _require(fits, "moe_token_unpermute_grad", "no kernel gives probs a gradient of another dtype")
    return unpermute_grad_v2(gradient, order, len(rows), rows.dtype, probs, padded_mode, restore_shape, rows)


OPERATORS: dict[str, Callable[..., Any]] = {
    "npu_grouped_matmul": grouped_matmul,
    "npu_grouped_matmul.List": grouped_matmul,
    "npu_moe_token_permute": permute,
    "npu_moe_token_permute_grad": permute_grad,
    "npu_moe_token_permute_grad_v2": permute_grad_v2,
    "npu_moe_token_unpermute": unpermute,
    "_npu_moe_token_unpermute": _unpermute_and_save,
    "npu_moe_token_unpermute_grad": unpermute_grad,
    "npu_moe_token_unpermute_grad_v2": unpermute_grad_v2,
}
