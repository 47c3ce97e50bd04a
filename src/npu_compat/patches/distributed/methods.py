"""The methods of ProcessGroup, in which every collective of torch.distributed ends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import torch_private

# The starts of the methods' names. Newer versions of torch have several names for one method.
REDUCTIONS = ("allreduce", "reduce", "_reduce_scatter")
COLLECTIVES = (*REDUCTIONS, "all", "_allgather", "broadcast", "gather", "scatter", "barrier")


def wrap(edits: Edits, starts: tuple[str, ...], wrapper_of: Callable[[Any], Callable[..., Any]]) -> None:
    for name in [name for name in vars(dist.ProcessGroup) if name.startswith(starts)]:
        edits.wrap(dist.ProcessGroup, name, wrapper_of)


def finished_work(outputs: list[torch.Tensor]) -> Any:
    """What a collective returns, for one that is already complete."""
    done: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    done.set_result(outputs)
    return torch_private.work_from_future(done)
