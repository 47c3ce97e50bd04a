"""HCCL binds fixed ports by default, so two processes on one card collide. NCCL takes any free port.

HCCL's manual says that if one rank of a group sets a port range, all must. A group can include a process that lacks the
layer, such as a vLLM server that receives weights. So the ranges are set only in Ray's workers: they often share cards,
and the layer reaches all of them.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Callable
from typing import Any

from npu_compat.ascend.releases import FIRST_GENERATION
from npu_compat.core.edits import Edits
from npu_compat.patches.distributed import hccl_backend
from npu_compat.processes import derived

_HOST, _NPU = "HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"
_SET_IN_RAY_WORKERS = "RAY_RAYLET_PID"


def apply(edits: Edits) -> None:
    hccl_backend.wrap_creation(edits, _with_free_ports)
    for name in (_HOST, _NPU):
        edits.on_undo(functools.partial(derived.offer, name, None))


def _with_free_ports(group: Any, create: Callable[[], Any]) -> Any:
    if _SET_IN_RAY_WORKERS in os.environ and _chip_has_port_ranges():
        derived.offer(_NPU, "auto")
        # A range would override the base port that the user chose.
        derived.offer(_HOST, None if "HCCL_IF_BASE_PORT" in os.environ else "auto")
    return create()


def _chip_has_port_ranges() -> bool:
    """The first-generation 910 and the 310 lack them. CANN is asked directly, since torch_npu would start a card."""
    soc_name = ctypes.CDLL("libascendcl.so").aclrtGetSocName
    soc_name.restype = ctypes.c_char_p
    chip = (soc_name() or b"").decode().removeprefix("Ascend")
    return bool(chip) and not re.fullmatch(FIRST_GENERATION, chip) and not chip.startswith("310")
