"""Exact float64 reductions. HCCL moves float64 but does not add it, so every rank gathers and reduces on its host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.patches.distributed import methods
from npu_compat.torch_internals import dispatcher, registry, torch_private
from npu_compat.torch_internals.cards import on_card

_REDUCERS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "product": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}


def apply(edits: Edits) -> None:
    # Every reducing function in torch.distributed ends in one of these methods.
    for name, exact in (
        ("allreduce", _all_reduce),
        ("allreduce_coalesced", _all_reduce),
        ("reduce", _reduce),
        ("reduce_scatter", _reduce_scatter),
        ("_reduce_scatter_base", _reduce_scatter_single),
    ):
        edits.wrap(dist.ProcessGroup, name, _diverting_float64_to(exact))
    if hasattr(dist.ProcessGroup, "reduce_scatter_single"):  # Only newer versions have this name for the last one.
        edits.wrap(dist.ProcessGroup, "reduce_scatter_single", _diverting_float64_to(_reduce_scatter_single))
    edits.wrap(torch.nn.parallel.DistributedDataParallel, "_lazy_init", _with_a_python_hook)
    for name, compute in (
        ("all_reduce", _functional_all_reduce),
        ("reduce_scatter_tensor", _functional_reduce_scatter),
    ):
        for operator in dispatcher.overloads("_c10d_functional", name):
            registry.intercept(edits, operator, lambda tensor, *rest: _is_float64(tensor), compute)


def _listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _is_float64(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.float64 and on_card(tensor)


def _diverting_float64_to(exact: Callable[..., None]) -> Callable[[Any], Callable[..., Any]]:
    def wrapper_of(original: Callable[..., Any]) -> Callable[..., Any]:
        def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
            if not args or not any(map(_is_float64, outputs := _listed(args[0]))):
                return original(group, *args, **kwargs)
            with torch.no_grad():
                exact(group, *args, **kwargs)
            return methods.finished_work(outputs)

        return collective

    return wrapper_of


def _operation(options: Any) -> str:
    operation = getattr(options, "reduceOp", options)
    return "sum" if operation is None else str(getattr(operation, "op", operation).name.lower())


def _reduced(group: Any, tensor: torch.Tensor, operation: str) -> torch.Tensor:
    if operation not in _REDUCERS:
        raise NotImplementedError(f"ReduceOp.{operation.upper()} of float64 is not supported on HCCL; use SUM instead")
    routes.fallback(
        "cpu", "float64 reduction", "HCCL cannot reduce float64, so the values are gathered and reduced on the CPU."
    )
    gathered = tensor.new_empty(group.size() * tensor.numel())
    if tensor.numel():
        group._allgather_base(gathered, tensor.detach().contiguous().view(-1)).wait()
    return _REDUCERS[operation](gathered.cpu().view(group.size(), *tensor.shape), 0)


def _all_reduce(group: Any, tensors: Any, opts: Any = None, op: Any = None) -> None:
    for tensor in _listed(tensors):
        tensor.copy_(_reduced(group, tensor, _operation(op if opts is None else opts)))


def _reduce(group: Any, tensors: Any, opts: Any, op: Any = None) -> None:
    root, operation = (opts, _operation(op)) if isinstance(opts, int) else (opts.rootRank, _operation(opts))
    for tensor in _listed(tensors):
        total = _reduced(group, tensor, operation)
        if group.rank() == root:
            tensor.copy_(total)


def _reduce_scatter(group: Any, outputs: Any, inputs: Any, opts: Any = None, op: Any = None) -> None:
    (output,) = _listed(outputs)
    parts = inputs if isinstance(outputs, torch.Tensor) else inputs[0]
    if len(parts) != group.size():
        raise ValueError(f"reduce_scatter takes one input for each of the {group.size()} ranks, not {len(parts)}")
    total = _reduced(group, torch.cat([part.flatten() for part in parts]), _operation(op if opts is None else opts))
    output.copy_(total.split([part.numel() for part in parts])[group.rank()].view_as(output))


def _reduce_scatter_single(group: Any, output: torch.Tensor, whole: torch.Tensor, opts: Any = None) -> None:
    if whole.numel() != output.numel() * group.size():
        raise ValueError("input tensor must be the same size as output size times world size")
    output.copy_(_reduced(group, whole, _operation(opts)).view(group.size(), *output.shape)[group.rank()])


def _functional_all_reduce(tensor: torch.Tensor, operation: str, group_name: Any) -> torch.Tensor:
    return _reduced(torch_private.process_group(group_name), tensor, operation).to(tensor.device)


def _functional_reduce_scatter(tensor: torch.Tensor, operation: str, size: int, group_name: Any) -> torch.Tensor:
    group = torch_private.process_group(group_name)
    return _reduced(group, tensor, operation).chunk(size)[group.rank()].to(tensor.device)


def _with_a_python_hook(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """DDP reduces in C++, past our wrappers, so a float64 model gets a Python hook at its first forward pass."""

    def lazy_init(self: Any) -> None:
        original(self)
        if any(map(_is_float64, self.parameters())) and not self._get_ddp_logging_data().get("comm_hook"):
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            self.register_comm_hook(self.process_group, allreduce_hook)

    return lazy_init
