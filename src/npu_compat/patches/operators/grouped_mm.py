"""``torch._grouped_mm`` in one launch. torch's fallback waits for the offsets, then launches once for each group."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.kernels import experts, is_fusable
from npu_compat.kernels.checked import Fusion
from npu_compat.kernels.precision import without_autocast
from npu_compat.torch_internals import dispatcher, registry


def apply(edits: Edits) -> None:
    operators = dispatcher.overloads("aten", "_grouped_mm")
    if not operators:
        raise Skip("this torch has no _grouped_mm, which came with 2.8")
    # Each form is another kernel of CANN's, so each gets a check of its own. torch's gradient formula calls them too.
    fusions = {
        form: Fusion(f"torch._grouped_mm, {form[0]}-D by {form[1]}-D", "experts", _fused, _plain)
        for form in ((2, 3), (2, 2), (3, 2))
    }

    def kernel(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
        _check(a, b, offs, bias, out_dtype)
        with torch.no_grad(), without_autocast(a):  # On CUDA, autocast has no rule for this operator.
            return torch.bmm(a, b) if offs is None else fusions[a.dim(), b.dim()](a, b, offs)

    registry.add_kernel(edits, operators[0], registry.NPU, kernel)


def _check(a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype | None) -> None:
    """What CUDA refuses, apart from its rules for alignment."""
    stacked = [len(each) for each in (a, b) if each.dim() == 3]
    problem = None
    if a.dim() not in (2, 3) or b.dim() not in (2, 3) or a.shape[-1] != b.shape[-2]:
        problem = f"the matrices must be 2-D or 3-D with one contraction size, not {list(a.shape)} and {list(b.shape)}"
    elif a.dtype != b.dtype or out_dtype not in (None, a.dtype) or not a.is_floating_point():
        problem = f"the matrices and the result must share a float dtype, not {a.dtype}, {b.dtype} and {out_dtype}"
    elif bias is not None:
        problem = "bias is not supported"
    elif (offs is None) != (len(stacked) == 2):
        problem = "offs must be given if a matrix is 2-D, and only then"
    elif offs is not None and (offs.dim() != 1 or offs.dtype != torch.int32 or stacked not in ([], [len(offs)])):
        problem = f"offs must hold one int32 for each group, not {offs.dtype} {list(offs.shape)}"
    if problem:
        raise RuntimeError(f"_grouped_mm: {problem}")


def _fused(a: Tensor, b: Tensor, offs: Tensor) -> Tensor | None:
    if a.dim() == 3:  # Groups of b's columns are groups of rows once both are transposed.
        transposed = _fused(b.t(), a.transpose(1, 2), offs)
        return None if transposed is None else transposed.t().contiguous()
    widths = (len(a), b.shape[1]) if b.dim() == 2 else b.shape[1:]
    fits = 0 < len(offs) <= experts.MAX_GROUPS and max(widths) < experts.INNER_LIMIT
    if not (fits and is_fusable(a) and is_fusable(b)):
        return None
    group_type = experts.GROUPS_OF_K if b.dim() == 2 else experts.GROUPS_OF_ROWS
    return experts.grouped_matmul(a, [b], offs.long(), group_type, are_counts=False)


def _plain(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """CUDA leaves the rows after the last group unwritten. Here they are NaN, which the first-call check skips."""
    if a.dim() == 3:
        return _plain(b.t(), a.transpose(1, 2), offs).t().contiguous()
    if b.dim() == 3:
        return experts.plain_grouped_matmul(a, [b], offs, experts.GROUPS_OF_ROWS)
    return experts.zero_empty_groups(experts.plain_grouped_matmul(a, [b], offs, experts.GROUPS_OF_K), offs, False)
