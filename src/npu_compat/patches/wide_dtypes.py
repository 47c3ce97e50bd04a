"""float64 and complex operators that the card refuses, computed another way."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.ascend import dispatcher, torch_private
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.patches.translation import on_card

# From torch_npu's API tables and from reported errors.
_NO_FLOAT64 = (
    *("mm", "bmm", "matmul", "mv", "dot", "vdot", "_addmm_activation"),
    *("addmm", "addmm_", "addmv", "addmv_", "addbmm", "addbmm_", "baddbmm", "baddbmm_"),
    *("convolution", "_convolution", "convolution_backward", "native_layer_norm", "native_layer_norm_backward"),
)

_edits: Edits | None = None  # While the patch is on.
_float64_is_intercepted = False
_lock = threading.Lock()


def apply(edits: Edits) -> None:
    global _edits
    _edits = edits
    edits.on_undo(_forget)
    torch_private.wrap_tensor_method(edits, "double", _double)
    for name, compute in (("index", _by_parts), ("gather", _by_parts), ("index_add", _on_cpu), ("index_add_", _on_cpu)):
        for operator in _overloads(name):
            way = _on_cpu if dispatcher.written_arguments(operator) else compute
            dispatcher.intercept(edits, operator, _is_complex, functools.partial(way, operator))


def would_narrow(tensor: object) -> bool:
    """Whether torch_npu would turn this tensor's cast to float64 into one to float32, and we are to prevent it."""
    return _edits is not None and on_card(tensor)


def notice(tensor: Any) -> Any:
    """Told of new tensors. Matrix products pay for the float64 check only once a program has such data on a card."""
    if not _float64_is_intercepted and on_card(tensor) and tensor.dtype is torch.float64 and tensor.dim():
        expect_float64()
    return tensor


def expect_float64() -> None:
    global _float64_is_intercepted
    with _lock:
        if _edits is not None and not _float64_is_intercepted:
            _intercept_float64(_edits)
            _float64_is_intercepted = True


def _forget() -> None:
    global _edits, _float64_is_intercepted
    _edits, _float64_is_intercepted = None, False


def _overloads(name: str) -> list[Any]:
    """All but the forms for named dimensions, which only call the others."""
    return [form for form in dispatcher.overloads("aten", name) if "dimname" not in form.name()]


def _intercept_float64(edits: Edits) -> None:
    for name in _NO_FLOAT64:
        for operator in _overloads(name):
            dispatcher.intercept(edits, operator, _is_float64, functools.partial(_on_cpu, operator))
    aten = torch.ops.aten
    dispatcher.intercept(edits, aten.matmul_backward.default, _is_float64, _matmul_backward)
    for operator in (aten.repeat_interleave.self_int, aten.repeat_interleave.self_Tensor):
        dispatcher.intercept(edits, operator, _is_float64, _repeat_interleave, above_autograd=True)


def _is_float64(first: Any, *rest: Any) -> bool:
    return first is not None and first.dtype is torch.float64


def _is_complex(first: torch.Tensor, *rest: Any) -> bool:
    return first.dtype.is_complex


def _double(original: Callable[..., Any]) -> Callable[..., Any]:
    def double(self: torch.Tensor, **kwargs: Any) -> Any:
        if on_card(self):
            return notice(torch.Tensor.to(self, self.device, torch.float64, **kwargs))
        return original(self, **kwargs)

    return double


def _kind(tensor: torch.Tensor) -> str:
    return "complex" if tensor.is_complex() else "float64"


def _on_cpu(operator: Any, *args: Any, **kwargs: Any) -> Any:
    name = operator.overloadpacket.__name__
    tensors = [value for value in torch_private.tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    if len(devices := {str(tensor.device) for tensor in tensors if tensor.dim()}) > 1 and name != "index":
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {sorted(devices)}")
    device = next(tensor.device for tensor in tensors if on_card(tensor))
    kind = _kind(args[0])
    routes.fallback("cpu", kind, f"the NPU has no {kind} kernel for {name} and a few like it, so they run on the CPU.")

    def moved(values: Any, where: Any) -> Any:
        return torch_private.tree_map_only(torch.Tensor, lambda tensor: tensor.to(where), values)

    host_args, host_kwargs = moved((args, kwargs), "cpu")
    result = operator(*host_args, **host_kwargs)
    written = []
    for place in dispatcher.written_arguments(operator):
        target, value = (
            (kwargs[place], host_kwargs[place]) if isinstance(place, str) else (args[place], host_args[place])
        )
        written.append((target if target.shape == value.shape else target.resize_(value.shape)).copy_(value))
    if written:
        return written[0] if len(written) == 1 else tuple(written)
    return moved(result, device)


def _by_parts(operator: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    routes.fallback(
        "costly", "complex lookup", "the NPU cannot index complex tensors, so real and imaginary parts go separately."
    )
    parts = torch.view_as_real(tensor.resolve_conj()).unbind(-1)
    return torch.view_as_complex(torch.stack([operator(part, *args, **kwargs) for part in parts], -1))


def _repeat_interleave(tensor: torch.Tensor, repeats: Any, dim: int | None = None, **kwargs: Any) -> torch.Tensor:
    routes.fallback(
        "costly", "float64 repeat_interleave", "the NPU cannot repeat float64 elements, so they are selected by index."
    )
    if dim is None:
        tensor, dim = tensor.flatten(), 0
    positions = torch.arange(tensor.shape[dim], device=tensor.device)
    return tensor.index_select(dim, positions.repeat_interleave(repeats, **kwargs))


def _matmul_backward(grad: torch.Tensor, left: torch.Tensor, right: torch.Tensor, wanted: list[bool]) -> Any:
    """torch_npu differentiates matmul with an operator of its own, which the CPU lacks."""
    rows = left if left.dim() > 1 else left[None]
    columns = right if right.dim() > 1 else right[:, None]
    grad = grad.reshape(*torch.broadcast_shapes(rows.shape[:-2], columns.shape[:-2]), rows.shape[-2], columns.shape[-1])
    return (
        (grad @ columns.mT).sum_to_size(rows.shape).reshape(left.shape) if wanted[0] else None,
        (rows.mT @ grad).sum_to_size(columns.shape).reshape(right.shape) if wanted[1] else None,
    )
