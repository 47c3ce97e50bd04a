"""Collectives that CUDA has and torch_npu lacks: card tensors in a gloo group, and gather in an HCCL group."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, torch_private
from npu_compat.torch_internals.cards import on_card

# The operators that gloo serves for CUDA tensors. Each writes to its first argument only.
_OPERATORS = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "barrier"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_"),
)
# gloo's thread needs the GIL to free a tensor, and torch_npu holds the GIL at exit while it waits for that thread. So
# the last collective's tensors are kept here, where the main thread frees them.
_last_on_the_host: list[Any] = []


def _is_on_the_host(group: Any) -> bool:
    """Whether the group has a backend for the CPU, and none for the NPU."""
    kinds = torch_private.backend_device_types(group)
    return "cpu" in kinds and "npu" not in kinds


def patch_gloo(edits: Edits) -> None:
    """Standing in front of the c10d operators also reaches DDP's calls from C++, but slows every HCCL collective.

    So that happens only once the default group is a gloo group, or another gloo group is given a card tensor.
    """
    lock = threading.Lock()
    is_intercepted = False

    def intercept() -> None:
        nonlocal is_intercepted
        with lock:
            if not is_intercepted:
                for name in _OPERATORS:
                    operator = getattr(torch.ops.c10d, name).default
                    dispatcher.intercept(edits, operator, _has_a_host_group, functools.partial(_via_host, operator))
                is_intercepted = True

    def watching_the_default_group(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def set_default_group(group: Any) -> None:
            if group is not None and _is_on_the_host(group):
                intercept()
            original(group)

        return set_default_group

    def retrying(original: Callable[..., Any]) -> Callable[..., Any]:
        def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(group, *args, **kwargs)
            except RuntimeError as error:
                if "No backend type associated with device type npu" not in str(error):
                    raise
            intercept()
            return original(group, *args, **kwargs)

        return collective

    edits.wrap(distributed_c10d, "_update_default_pg", watching_the_default_group)
    if dist.is_initialized() and _is_on_the_host(dist.group.WORLD):
        intercept()
    # The methods are named after the operators, but newer versions of torch have added other names.
    stems = ("all", "_allgather", "broadcast", "reduce", "_reduce_scatter", "gather", "scatter", "barrier")
    for name in [name for name in vars(dist.ProcessGroup) if name.startswith(stems)]:
        edits.wrap(dist.ProcessGroup, name, retrying)
    edits.wrap(torch.nn.parallel.distributed, "_verify_param_shape_across_processes", retrying)


def _has_a_host_group(*args: Any) -> bool:
    return _is_on_the_host(dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject))))


def _via_host(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the collective on copies in host memory, as gloo does for CUDA tensors, and waits for it."""
    if operator is not torch.ops.c10d.barrier.default:
        why = "gloo cannot read the NPU's memory, so its collectives wait for a copy to the host and back."
        routes.fallback("cpu", "gloo collective", why)
    copies = torch_private.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), args)
    result = operator(*copies, **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    _last_on_the_host[:] = copies, result
    outputs = torch_private.tree_leaves(args[0])
    for output, copy in zip(outputs, torch_private.tree_leaves(copies[0]), strict=True):
        output.detach().copy_(copy)
    done: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    done.set_result(outputs)
    work = torch_private.work_from_future(done).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def patch_gather(edits: Edits) -> None:
    edits.wrap(dist.ProcessGroup, "gather", _gathering_on_every_rank)
    # torch_npu replaces these two functions by its own, which lack `group_dst` and do not serve gloo.
    for name, wrapper_of in (("gather", _gather), ("gather_object", _taking_a_group_rank)):
        edits.wrap(distributed_c10d, name, wrapper_of)
        edits.set(dist, name, getattr(distributed_c10d, name))


def _announce_gather() -> None:
    why = "HCCL has no gather, so every rank receives all the tensors for a moment, and needs the memory for them."
    routes.fallback("costly", "gather", why)


def _gathering_on_every_rank(original: Callable[..., Any]) -> Callable[..., Any]:
    def gather(group: Any, *args: Any, **kwargs: Any) -> Any:
        # The method takes either (output_tensors, input_tensors, opts) or (output_tensors, input_tensor, root).
        named = dict(zip(("output_tensors", "input_tensors", "opts"), args, strict=False), **kwargs)
        given = named.get("input_tensors", named.get("input_tensor"))
        is_single = isinstance(given, torch.Tensor)
        tensor: Any = given if is_single else given[0] if given else None
        if not on_card(tensor) or "npu" not in torch_private.backend_device_types(group):
            return original(group, *args, **kwargs)
        _announce_gather()
        root = named.get("root", named.get("opts", 0))
        if group.rank() != getattr(root, "rootRank", root):
            return group.allgather([[tensor.new_empty(tensor.shape) for _ in range(group.size())]], [tensor])
        outputs = named["output_tensors"]
        return group.allgather([outputs] if is_single else outputs, [tensor])

    return gather


def _global_rank(group: Any, dst: int | None, group_dst: int | None) -> int:
    if dst is not None and group_dst is not None:
        raise ValueError("Can't specify both group_rank and global_rank")
    members: Any = group or dist.group.WORLD
    return (dst or 0) if group_dst is None else dist.get_global_rank(members, group_dst)


def _gather(original: Callable[..., Any]) -> Callable[..., Any]:
    def gather(
        tensor: Any,
        gather_list: Any = None,
        dst: int | None = None,
        group: Any = None,
        async_op: bool = False,
        group_dst: int | None = None,
    ) -> Any:
        if dist.get_rank(group) < 0:
            return original(tensor, gather_list, dst or 0, group, async_op)
        dst = _global_rank(group, dst, group_dst)
        members: Any = group or dist.group.WORLD
        if not (on_card(tensor) and _is_on_the_host(members)):
            if on_card(tensor):
                _announce_gather()
            return original(tensor, gather_list, dst, group, async_op)
        distributed_c10d._validate_output_list_for_rank(dist.get_rank(), dst, gather_list)
        options = dist.GatherOptions()
        options.rootRank = dist.get_group_rank(members, dst)
        work = members.gather([gather_list] if gather_list else [], [tensor], options)
        return work if async_op else None

    return gather


def _taking_a_group_rank(original: Callable[..., Any]) -> Callable[..., Any]:
    def gather_object(
        obj: Any, object_gather_list: Any = None, dst: int | None = None, group: Any = None, group_dst: Any = None
    ) -> Any:
        is_member = dist.get_rank(group) >= 0
        return original(obj, object_gather_list, _global_rank(group, dst, group_dst) if is_member else 0, group)

    return gather_object
