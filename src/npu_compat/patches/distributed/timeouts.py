"""HCCL takes its timeouts from the environment, and would give up long before the process group's."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d

from npu_compat.ascend.limits import HCCL_CONNECT_TIMEOUTS, HCCL_DEFAULT_EXEC_TIMEOUT, HCCL_MAX_EXEC_TIMEOUT
from npu_compat.core import routes
from npu_compat.core.edits import Edits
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

    # Every way to make a group calls _new_process_group_helper, with the default timeout filled in.
    def deriving(original: Any) -> Callable[..., Any]:
        def new_group(*args: Any, **kwargs: Any) -> Any:
            backend, timeout = str(args[3]), kwargs.get("timeout")
            if isinstance(timeout, timedelta) and ("hccl" in backend or backend == "undefined"):
                follow(timeout)
            return original(*args, **kwargs)

        return new_group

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

    edits.wrap(distributed_c10d, "_new_process_group_helper", deriving)
    edits.wrap(distributed_c10d, "_set_pg_timeout", reaching_hccl)
    for name in (_CONNECT, _EXECUTE):
        edits.on_undo(functools.partial(derived.offer, name, None))
