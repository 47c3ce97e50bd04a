"""``gather`` in an HCCL group, which has no such collective."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.patches.distributed.gloo import is_on_the_host
from npu_compat.torch_internals import torch_private
from npu_compat.torch_internals.cards import on_card


def apply(edits: Edits) -> None:
    edits.wrap(dist.ProcessGroup, "gather", _gathering_on_every_rank)
    # torch_npu replaces these two functions by its own, which lack `group_dst` and do not serve gloo.
    # https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/distributed/distributed_c10d.py#L167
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
        if not (on_card(tensor) and is_on_the_host(members)):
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
