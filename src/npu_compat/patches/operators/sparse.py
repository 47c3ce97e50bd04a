"""Sparse tensors, which torch_npu can hold but hardly compute with.

A product with a dense matrix runs on the card. Each other operator that only the CPU has runs there.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.patches.operators.calls import tensors_of
from npu_compat.torch_internals import dispatcher, registry, torch_private
from npu_compat.torch_internals.observers import OperatorCall

_aten = torch.ops.aten
_CHUNK = 2**26  # The most elements of the dense factor that are gathered at once.


def apply(edits: Edits) -> None:
    for layout in ("Sparse", "SparseCsr"):
        key = f"{layout}PrivateUse1"
        kernels: dict[Any, Any] = {
            _aten.addmm.default: _addmm,
            _aten.addmm.out: _addmm,
            _aten.addmv.out: _addmv,
            _aten.matmul_backward.default: _matmul_backward,
            **dict.fromkeys(dispatcher.overloads("npu", "_npu_dtype_cast"), _cast),
            **dict.fromkeys(dispatcher.overloads("npu", "npu_dtype_cast"), _cast),
        }
        served = set(dispatcher.names_with_a_kernel("aten", key))
        for name in set(dispatcher.names_with_a_kernel("aten", f"{layout}CPU")) - served:
            operator = dispatcher.find(name)
            kernels.setdefault(operator, functools.partial(_on_cpu, operator))
        for operator, kernel in kernels.items():
            if not registry.has_kernel(operator, key):
                registry.add_kernel(edits, operator, key, kernel)
    # torch_npu has kernels for these, which the gradient of a sparse tensor calls, but they fail an assertion.
    projection = _aten._sparse_mask_projection.default
    registry.add_kernel(edits, _aten.sparse_mask.default, "SparsePrivateUse1", _sparse_mask, replaces=True)
    registry.add_kernel(edits, projection, "SparsePrivateUse1", functools.partial(_on_cpu, projection), replaces=True)


def _addmm(
    added: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None
) -> Tensor:
    sparse = [tensor for tensor in (added, left, right, out) if tensor is not None and tensor.layout != torch.strided]
    if len(sparse) > 1 or not (sparse[0] is left or sparse[0] is right) or not _is_a_product(left, right, sparse[0]):
        operator, outs = (_aten.addmm.default, {}) if out is None else (_aten.addmm.out, {"out": out})
        return _on_cpu(operator, added, left, right, beta=beta, alpha=alpha, **outs)  # type: ignore[no-any-return]
    if sparse[0] is left:
        rows, columns, values = _entries(left)
        product = _product(len(left), rows, columns, values, right)
    else:
        rows, columns, values = _entries(right)
        product = _product(right.shape[1], columns, rows, values, left.t()).t().contiguous()
    product = product if alpha == 1 else product * alpha
    product = product + added.expand_as(product) * beta if beta else product  # With beta = 0, NaN is ignored.
    return product if out is None else out.resize_(product.shape).copy_(product)


def _addmv(added: Tensor, matrix: Tensor, vector: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Tensor) -> Tensor:
    product = _addmm(added.unsqueeze(-1), matrix, vector.unsqueeze(-1), beta=beta, alpha=alpha).squeeze(-1)
    return out.resize_(product.shape).copy_(product)


def _matmul_backward(grad: Tensor, left: Tensor, right: Tensor, wanted: list[bool]) -> tuple[Tensor | None, ...]:
    """torch_npu differentiates ``@`` with an operator of its own, which takes no sparse tensor."""
    if right.dim() == 1:
        return torch.outer(grad, right) if wanted[0] else None, left.t() @ grad if wanted[1] else None
    return grad @ right.t() if wanted[0] else None, left.t() @ grad if wanted[1] else None


def _is_a_product(left: Tensor, right: Tensor, sparse: Tensor) -> bool:
    """Whether these are two matrices that fit. For all else, the CPU has the kernel or the error message."""
    return (
        left.dim() == right.dim() == sparse.sparse_dim() == 2
        and (left.shape[1], left.dtype, left.device) == (len(right), right.dtype, right.device)
        and sparse.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    )


def _entries(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row, the column and the value of each stored element."""
    if matrix.layout == torch.sparse_coo:
        rows, columns = matrix._indices()
        return rows, columns, matrix._values()
    if matrix.layout == torch.sparse_csc:
        columns, rows, values = _entries(matrix.t())
        return rows, columns, values
    # The row of an element is the number of rows that end at or before it.
    values, ends = matrix.values(), matrix.crow_indices()[1:].long()
    rows = ends.new_zeros(len(values) + 1).index_add_(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]
    return rows, matrix.col_indices(), values


def _product(height: int, rows: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    dtype = torch.promote_types(dense.dtype, torch.float32) if dense.is_floating_point() else dense.dtype
    product = dense.new_zeros((height, dense.shape[1]), dtype=dtype)
    step = max(_CHUNK // max(dense.shape[1], 1), 1)
    for start in range(0, len(values), step):
        part = slice(start, start + step)
        product.index_add_(0, rows[part], dense.index_select(0, columns[part]).to(dtype) * values[part, None])
    return product.to(dense.dtype)


def _sparse_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.shape != mask.shape:
        return _on_cpu(_aten.sparse_mask.default, tensor, mask)  # type: ignore[no-any-return]
    places = mask._indices().clone()
    return torch.sparse_coo_tensor(places, tensor[tuple(places)], mask.shape, is_coalesced=mask.is_coalesced())


def _cast(tensor: Tensor, dtype: torch.dtype, *rest: Any) -> Tensor:
    return tensor.to(tensor.device, dtype)  # With a device named, torch_npu leaves the cast to torch.


def _on_cpu(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    why = f"the NPU has no sparse kernel for {operator.name()}, so that and other such operators run on the CPU."
    routes.fallback("cpu", "sparse", why)
    call = OperatorCall(operator, dict(zip(dispatcher.argument_names(operator), args, strict=False), **kwargs))
    card = next((tensor.device for tensor in tensors_of(call.arguments.values()) if not tensor.is_cpu), None)
    arguments = torch_private.tree_map_only(Tensor, Tensor.cpu, call.arguments)
    if "device" in arguments:
        card, arguments["device"] = arguments["device"], torch.device("cpu")
    on_cpu = OperatorCall(operator, arguments)
    result = on_cpu.run()
    written = tensors_of(call.written())
    for target, value in zip(written, tensors_of(on_cpu.written()), strict=True):
        if target.layout == torch.sparse_coo:
            target.sparse_resize_and_clear_(value.shape, value.sparse_dim(), value.dense_dim()).copy_(value.to(card))
        elif target.layout == torch.strided:
            target.resize_(value.shape).copy_(value)
        else:
            target.resize_as_sparse_(value.to(card)).copy_(value.to(card))
    if dispatcher.returns_an_argument(operator):
        return written[0] if len(written) == 1 else tuple(written)
    return torch_private.tree_map_only(Tensor, lambda tensor: tensor.to(card), result)
