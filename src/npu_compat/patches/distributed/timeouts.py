"""HCCL takes its timeouts from the environment, and would give up long before the process group's."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from npu_compat.ascend.limits import HCCL_CONNECT_TIMEOUTS, HCCL_DEFAULT_EXEC_TIMEOUT, HCCL_MAX_EXEC_TIMEOUT
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.patches.distributed import hccl_backend
from npu_compat.processes import derived
from npu_compat.torch_internals import torch_private

_CONNECT, _EXECUTE = "HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"
_MARGIN = 60  # torch_npu wants HCCL to time out before the group does, so that HCCL's log says why.


def _offer_timeouts(seconds: int) -> None:
    derived.offer(_CONNECT, str(min(max(seconds, HCCL_CONNECT_TIMEOUTS[0]), HCCL_CONNECT_TIMEOUTS[-1])))
    execute = min(seconds - _MARGIN, HCCL_MAX_EXEC_TIMEOUT)
    derived.offer(_EXECUTE, str(execute) if execute > HCCL_DEFAULT_EXEC_TIMEOUT else None)


def follow_group_timeout(edits: Edits) -> None:
    longest = 0
    first_limit: int | None = None  # The execution timeout when the first group was made. HCCL reads it only once.

    def follow(timeout: timedelta) -> None:
        nonlocal longest, first_limit
        seconds = math.ceil(timeout.total_seconds())
        # All groups share the two variables, so the longest timeout counts.
        longest = max(longest if distributed_c10d.is_initialized() else 0, seconds)
        _offer_timeouts(longest)
        if derived.chosen_by_user(_EXECUTE):
            return
        first_limit = first_limit or int(os.environ.get(_EXECUTE, HCCL_DEFAULT_EXEC_TIMEOUT))
        if seconds - _MARGIN > first_limit:
            why = (
                f"HCCL waits {first_limit} s for a collective, not the group's {seconds} s. It reads that limit once "
                f"in a process, so for more, set {_EXECUTE} before the first group is made."
            )
            routes.fallback("changed", _EXECUTE, why)

    def create_backend(group: Any, create: Callable[[], Any]) -> Any:
        timeout = group.timeout
        follow(timeout)
        # For each group whose timeout is shorter than HCCL's, torch_npu warns that HCCL's log may be missing. NCCL's
        # usual ten minutes are such a timeout. It does not check torch's default, and reads the option at each call.
        # https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/csrc/distributed/ProcessGroupHCCL.cpp#L1251
        group.timeout = dist.default_pg_timeout
        backend = create()
        if timeout != dist.default_pg_timeout:
            backend.options._timeout = timeout
        return backend

    def reaching_hccl(original: Any) -> Callable[..., None]:
        def set_timeout(timeout: timedelta, group: Any = None) -> None:
            members = group or distributed_c10d._get_default_group()
            kinds = torch_private.backend_device_types(members) if distributed_c10d.get_rank(members) >= 0 else set()
            if "npu" in kinds:
                follow(timeout)
                members._get_backend(torch.device("npu")).options._timeout = timeout
            if kinds != {"npu"}:  # torch's own function knows only gloo and NCCL, and warns if it finds neither.
                original(timeout, group)

        return set_timeout

    hccl_backend.wrap_creation(edits, create_backend)
    edits.wrap(distributed_c10d, "_set_pg_timeout", reaching_hccl)
    for name in (_CONNECT, _EXECUTE):
        edits.on_undo(functools.partial(derived.offer, name, None))
