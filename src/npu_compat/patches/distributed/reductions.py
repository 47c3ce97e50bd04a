"""Reductions that NCCL has and HCCL lacks, float64 above all. Every rank gathers the values and reduces on its host."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.patches.distributed import methods
from npu_compat.patches.distributed.reduction_call import ReductionCall
from npu_compat.torch_internals import dispatcher, registry, torch_private
from npu_compat.torch_internals.cards import on_card


def _average(values: torch.Tensor, dim: int) -> torch.Tensor:
    """NCCL rounds the average of integers towards zero."""
    return values.sum(dim).div(values.size(dim), rounding_mode=None if values.is_floating_point() else "trunc")


_REDUCERS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.sum,
    "avg": _average,
    "product": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}


def apply(edits: Edits) -> None:
    methods.wrap(edits, methods.REDUCTIONS, _on_the_host_if_needed)
    edits.wrap(torch.nn.parallel.DistributedDataParallel, "_lazy_init", _with_a_python_hook)
    # DTensor and compiled code use functional collectives, which reach the group from C++.
    for name, compute in (
        ("all_reduce", _functional_all_reduce),
        ("all_reduce_", lambda tensor, *rest: tensor.copy_(_functional_all_reduce(tensor, *rest))),
        ("reduce_scatter_tensor", _functional_reduce_scatter),
    ):
        for operator in dispatcher.overloads("_c10d_functional", name):
            registry.wrap_key(edits, operator, registry.BACKEND_SELECT, functools.partial(_functional, compute))


def _functional(compute: Callable[..., Any], proceed: Callable[..., Any], *args: Any) -> Any:
    is_lacking = _hccl_lacks(compute is _functional_reduce_scatter, *args[:2])
    return (compute if is_lacking else proceed)(*args)


def _hccl_lacks(scatters: bool, tensor: torch.Tensor, operation: str) -> bool:
    dtype = tensor.dtype
    if not on_card(tensor) or operation not in _REDUCERS:
        return False
    if operation == "avg" and not (dtype.is_floating_point or dtype.is_complex):
        return dtype is not torch.bool  # NCCL refuses that too.
    if operation == "product" and dtype in (torch.int16, torch.bfloat16):
        return True
    # torch_npu widens bytes for all_reduce and reduce, but not for reduce_scatter.
    return dtype is torch.float64 or (scatters and dtype in (torch.uint8, torch.bool))


def _on_the_host_if_needed(original: Callable[..., Any]) -> Callable[..., Any]:
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        call = ReductionCall(args, kwargs)
        operation = call.operation
        if not any(_hccl_lacks(call.scatters, tensor, operation) for tensor in call.outputs):
            return original(group, *args, **kwargs)
        with torch.no_grad():
            (_reduce_scatter if call.scatters else _reduce)(group, call)
        return methods.finished_work(call.outputs)

    return collective


def _reduced(group: Any, tensor: torch.Tensor, operation: str) -> torch.Tensor:
    """The reduction of `tensor` over the group, on the host."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    what = dtype if tensor.dtype is torch.float64 else f"{dtype} with ReduceOp.{operation.upper()}"
    why = f"HCCL cannot reduce {what}, so the values are gathered and reduced on the CPU."
    routes.fallback("cpu", f"{dtype} reduction", why)
    gathered = tensor.new_empty(group.size() * tensor.numel())
    if tensor.numel():
        group._allgather_base(gathered, tensor.detach().contiguous().view(-1)).wait()
    return _REDUCERS[operation](gathered.cpu().view(group.size(), *tensor.shape), 0).to(tensor.dtype)


def _reduce(group: Any, call: ReductionCall) -> None:
    for tensor in call.outputs:
        total = _reduced(group, tensor, call.operation)
        if call.root in (None, group.rank()):
            tensor.copy_(total)


def _reduce_scatter(group: Any, call: ReductionCall) -> None:
    if len(call.inputs) == len(call.outputs):  # Each input holds the parts of all ranks.
        for output, whole in zip(call.outputs, call.inputs, strict=True):
            if whole.numel() != output.numel() * group.size():
                raise ValueError("input tensor must be the same size as output size times world size")
            output.copy_(_reduced(group, whole, call.operation).view(group.size(), *output.shape)[group.rank()])
        return
    parts, (output,) = call.inputs, call.outputs
    if len(parts) != group.size():
        raise ValueError(f"reduce_scatter takes one input for each of the {group.size()} ranks, not {len(parts)}")
    total = _reduced(group, torch.cat([part.flatten() for part in parts]), call.operation)
    output.copy_(total.split([part.numel() for part in parts])[group.rank()].view_as(output))


def _functional_all_reduce(tensor: torch.Tensor, operation: str, group_name: Any) -> torch.Tensor:
    return _reduced(torch_private.process_group(group_name), tensor, operation).to(tensor.device)


def _functional_reduce_scatter(tensor: torch.Tensor, operation: str, size: int, group_name: Any) -> torch.Tensor:
    group = torch_private.process_group(group_name)
    return _reduced(group, tensor, operation).chunk(size)[group.rank()].to(tensor.device)


def _with_a_python_hook(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """DDP reduces in C++, past our wrappers, so a float64 model gets a Python hook at its first forward pass."""

    def lazy_init(self: Any) -> None:
        original(self)
        needs_it = any(_hccl_lacks(False, parameter, "sum") for parameter in self.parameters())
        if needs_it and not self._get_ddp_logging_data().get("comm_hook"):
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            self.register_comm_hook(self.process_group, allreduce_hook)

    return lazy_init
