"""ReduceOp.AVG and PREMUL_SUM as NCCL has them: the scaling is part of the collective.

torch_npu scales with ordinary in-place operators. Autograd records those, so an averaged loss has its gradient divided,
and a parameter is refused. It also divides only after the sum, which overflows in float16. Before its release 26.0 it
has no PREMUL_SUM, and since then it scales the caller's input in place.
https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/csrc/distributed/ProcessGroupHCCL.cpp#L4815
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.patches.distributed import methods
from npu_compat.patches.distributed.reduction_call import ReductionCall
from npu_compat.torch_internals import dispatcher, registry, torch_private
from npu_compat.torch_internals.cards import on_card

# Under this guard, a write in place is neither recorded nor counted in the tensor's version.
_unseen_by_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # type: ignore[attr-defined]


def apply(edits: Edits) -> None:
    methods.wrap(edits, methods.REDUCTIONS, _scaling_like_nccl)
    # torch_npu copies these collectives' results into place, where NCCL writes them directly.
    methods.wrap(edits, ("alltoall", "all_to_all"), _hidden_from_autograd)
    for name in ("all_reduce", "reduce_scatter_tensor"):
        for operator in dispatcher.overloads("_c10d_functional", name):
            registry.wrap_key(edits, operator, registry.BACKEND_SELECT, _functional_average)


def _hidden_from_autograd(original: Callable[..., Any]) -> Callable[..., Any]:
    def collective(*args: Any, **kwargs: Any) -> Any:
        with _unseen_by_autograd():
            return original(*args, **kwargs)

    return collective


def _scaling_like_nccl(original: Callable[..., Any]) -> Callable[..., Any]:
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        call = ReductionCall(args, kwargs)
        if not any(map(on_card, call.outputs)):
            return original(group, *args, **kwargs)
        with _unseen_by_autograd():
            factor = _factor_before_the_sum(group, call)
            only_sends = call.root not in (None, group.rank())
            if factor is not None:
                # An input that the collective does not overwrite must keep its values.
                scale = torch.mul if call.scatters or only_sends else torch.Tensor.mul_
                return call.as_a_sum(functools.partial(original, group), lambda tensor: scale(tensor, factor))
            if only_sends and call.operation == "avg" and call.outputs[0].dtype in (torch.float32, torch.bfloat16):
                # torch_npu would divide the tensors of these ranks too. To HCCL, the root's average is also a sum.
                return call.as_a_sum(functools.partial(original, group), lambda tensor: tensor)
            return original(group, *args, **kwargs)

    return collective


def _factor_before_the_sum(group: Any, call: ReductionCall) -> Any:
    operation = call.operation
    if operation == "avg" and call.outputs[0].dtype is torch.float16:
        return 1 / group.size()
    if operation != "premul_sum":
        return None
    if not call.outputs[0].is_floating_point():
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
    factor = call.factor
    return factor.reshape(()) if isinstance(factor, torch.Tensor) else factor


def _functional_average(proceed: Callable[..., Any], tensor: torch.Tensor, operation: str, *rest: Any) -> Any:
    """A functional collective reaches the group from C++, past the wrappers of its methods."""
    if operation == "avg" and tensor.dtype is torch.float16:
        return proceed(tensor / torch_private.process_group(rest[-1]).size(), "sum", *rest)
    return proceed(tensor, operation, *rest)
