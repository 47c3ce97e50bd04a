"""Operators that torch takes apart before a DTensor sees them, but for which torch_npu has kernels of its own.

DTensor has no sharding rule for what those kernels call, or they mix it with a plain tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import registry
from npu_compat.torch_internals.cards import on_card

_aten = torch.ops.aten


def apply(edits: Edits) -> None:
    handlers = DTensor._op_dispatcher._custom_op_handlers
    edits.set_item(handlers, torch.ops.npu._npu_dropout.default, _dropout)
    edits.set_item(handlers, torch.ops.npu.npu_dropout_backward.default, _dropout_backward)
    # Compat: torch < 2.10. Later releases of torch_npu leave these to torch.
    if registry.has_kernel(_aten.to.device, registry.NPU):
        edits.set(DTensor, "to", _to)
        edits.set(DTensor, "type", _type)
        edits.set(DTensor, "double", functools.partialmethod(_to, torch.float64))
        for operator in (_aten.repeat_interleave.self_int, _aten.to.dtype_layout):
            edits.set_item(handlers, operator, _decompose)
        edits.wrap_with(DTensor._op_dispatcher, "_try_replicate_spec_for_scalar_tensor", _replicating_zeros)
    # Compat: torch < 2.6. Its torch_npu has a kernel for every overload of `to`, so no move keeps a DTensor.
    if registry.has_kernel(_aten.to.dtype_layout, registry.NPU):
        edits.set(DTensor, "to", _to_by_torchs_kernel)
        edits.set(DTensor, "double", functools.partialmethod(_to_by_torchs_kernel, torch.float64))
        edits.set(DTensor, "cpu", functools.partialmethod(_to_by_torchs_kernel, "cpu"))
        edits.set(DTensor, "cuda", _to_the_card)
        edits.set(DTensor, "type_as", lambda self, other: self.to(other))


def _dropout(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """DTensor draws the mask itself, so that replicas get the same one and shards get different ones."""
    x, probability = args
    kept = torch.empty_like(x, dtype=torch.float32).uniform_() >= probability
    return _dropout_backward(operator, (x, kept, probability), kwargs), kept


def _dropout_backward(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    values, kept, probability = args
    return values * kept * (1 / (1 - probability) if probability < 1 else 0.0)  # type: ignore[no-any-return]


def _decompose(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator.decompose(*args, **kwargs)


def _to(self: DTensor, *args: Any, **kwargs: Any) -> Any:
    """Given both a device and a dtype, torch_npu copies into a plain tensor. It leaves another overload to torch."""
    options = _parse_to(*args, **kwargs)
    device, dtype = options["device"], options["dtype"]
    # For a copy and for float64, the layer itself names the device.
    names_both = options["copy"] or dtype is torch.float64 or (device is not None and dtype is not None)
    if not (names_both and on_card(self)):
        return torch.Tensor.to(self, *args, **kwargs)
    return _aten.to.dtype_layout(self, **options)


def _parse_to(*args: Any, copy: bool = False, **kwargs: Any) -> dict[str, Any]:
    if sum(isinstance(argument, bool) for argument in args) == 2:  # They are `non_blocking` and `copy`.
        args, copy = args[:-1], args[-1]
    device, dtype, non_blocking, order = torch._C._nn._parse_to(*args, **kwargs)
    return {"dtype": dtype, "device": device, "non_blocking": non_blocking, "copy": copy, "memory_format": order}


def _to_by_torchs_kernel(self: DTensor, *args: Any, **kwargs: Any) -> Any:
    return _aten.to.dtype_layout.decompose(self, **_parse_to(*args, **kwargs))


def _to_the_card(self: DTensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return self.to("npu" if device is None else device, non_blocking=non_blocking, **kwargs)


def _type(self: DTensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if isinstance(dtype, torch.dtype):
        return self.to(dtype, non_blocking)
    return torch.Tensor.type(self, dtype, non_blocking)


def _replicating_zeros(original: Callable[..., Any], operator: Any, tensor: torch.Tensor, mesh: Any) -> Any:
    """For ``p=1``, torch_npu's dropout multiplies by a plain tensor of zeros, which DTensor would refuse."""
    # https://github.com/Ascend/op-plugin/blob/517f2e7/op_plugin/ops/opapi/DropoutKernelNpuOpApi.cpp#L29
    is_refused = tensor.numel() != 1 and not DTensor._op_dispatcher._allow_implicit_replication
    if is_refused and operator in (_aten.mul.Tensor, _aten.mul_.Tensor) and on_card(tensor) and not tensor.any():
        return DTensor.from_local(tensor, mesh, run_check=False)._spec
    return original(operator, tensor, mesh)
