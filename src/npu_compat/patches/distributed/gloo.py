"""Card tensors in a gloo group. CUDA allows them, and torch_npu does not."""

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
from npu_compat.patches.distributed import methods
from npu_compat.torch_internals import torch_private

# The operators that gloo serves for CUDA tensors. Each writes to its first argument only.
_OPERATORS = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "barrier"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_"),
)
# gloo's thread needs the GIL to free a tensor, and torch_npu holds the GIL at exit while it waits for that thread. So
# the last collective's tensors are kept here, where the main thread frees them.
_last_on_the_host: list[Any] = []


def is_on_the_host(group: Any) -> bool:
    """Whether the group has a backend for the CPU, and none for the NPU."""
    kinds = torch_private.backend_device_types(group)
    return "cpu" in kinds and "npu" not in kinds


def apply(edits: Edits) -> None:
    """Wrap the c10d operators once the default group is a gloo group, or another gloo group gets a card tensor.

    Wrapping the operators also reaches DDP's calls from C++. It slows every HCCL collective, so it waits until then.
    """
    lock = threading.Lock()
    is_intercepted = False

    def intercept() -> None:
        from npu_compat.torch_internals import registry

        nonlocal is_intercepted
        with lock:
            if not is_intercepted:
                for name in _OPERATORS:
                    operator = getattr(torch.ops.c10d, name).default
                    registry.wrap_key(edits, operator, registry.BACKEND_SELECT, functools.partial(_route, operator))
                is_intercepted = True

    def watching_the_default_group(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def set_default_group(group: Any) -> None:
            if group is not None and is_on_the_host(group):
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
    if dist.is_initialized() and is_on_the_host(dist.group.WORLD):
        intercept()
    methods.wrap(edits, methods.COLLECTIVES, retrying)
    edits.wrap(torch.nn.parallel.distributed, "_verify_param_shape_across_processes", retrying)


def _route(operator: Any, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    return _via_host(operator, *args, **kwargs) if is_on_the_host(group) else proceed(*args, **kwargs)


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
    work = methods.finished_work(outputs).boxed()
    return (args[0], work) if isinstance(result, tuple) else work
