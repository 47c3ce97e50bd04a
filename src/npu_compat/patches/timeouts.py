"""HCCL takes its timeouts from the environment, and would give up long before the process group's."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from npu_compat.ascend.limits import HCCL_CONNECT_TIMEOUTS, HCCL_DEFAULT_EXEC_TIMEOUT, HCCL_MAX_EXEC_TIMEOUT
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.processes import derived

_CONNECT, _EXECUTE = "HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"
_MARGIN = 60  # torch_npu wants HCCL to time out before the group does, so that HCCL's log says why.


def _offer_timeouts(seconds: int) -> None:
    derived.offer(_CONNECT, str(min(max(seconds, HCCL_CONNECT_TIMEOUTS[0]), HCCL_CONNECT_TIMEOUTS[-1])))
    execute = min(seconds - _MARGIN, HCCL_MAX_EXEC_TIMEOUT)
    derived.offer(_EXECUTE, str(execute) if execute > HCCL_DEFAULT_EXEC_TIMEOUT else None)
    if seconds - _MARGIN > execute and os.environ[_EXECUTE] == str(execute):
        why = f"HCCL waits {execute} s for a collective, not the group's {seconds} s. Set {_EXECUTE} for more."
        routes.fallback("changed", _EXECUTE, why)


def follow_group_timeout(edits: Edits) -> None:
    from torch.distributed import distributed_c10d

    longest = 0

    # Every way to make a group calls _new_process_group_helper, with the default timeout filled in.
    def deriving(original: Any) -> Callable[..., Any]:
        def new_group(*args: Any, **kwargs: Any) -> Any:
            nonlocal longest
            if isinstance(timeout := kwargs.get("timeout"), timedelta):
                # All groups share the two variables, so the longest timeout counts.
                earlier = longest if distributed_c10d.is_initialized() else 0
                longest = max(earlier, math.ceil(timeout.total_seconds()))
                _offer_timeouts(longest)
            return original(*args, **kwargs)

        return new_group

    edits.wrap(distributed_c10d, "_new_process_group_helper", deriving)
    for name in (_CONNECT, _EXECUTE):
        edits.on_undo(functools.partial(derived.offer, name, None))
