"""Says which forward pass is running, so that its layers can share what one of them has read from the card.

A pass is the outermost call of a module. It is found on Python's stack, so that calling a module costs nothing extra.
`model.forward(x)` and `model.encode(x)` put no call around their layers. So the modules that one line calls in turn
also make one pass, until it calls one of them again.
"""

from __future__ import annotations

import sys
import threading
from types import CodeType, FrameType

import torch

_MODULE_CALL = torch.nn.Module.__call__.__code__
# The pass is kept among the variables of its frame. Keeping the frame instead would keep the model and its inputs.
_VARIABLE = "_npu_compat_forward_pass"
_latest = threading.local()


class ForwardPass:
    def __init__(self, caller: tuple[CodeType, int] | None) -> None:
        self.caller = caller  # The code and the instruction that called the outermost modules.
        self.module_ids: set[int] = set()


def current() -> ForwardPass | None:
    """None outside every module."""
    frame = _outermost_module_call()
    if frame is None:
        return None
    variables = frame.f_locals
    if _VARIABLE not in variables:
        variables[_VARIABLE] = _join_or_start(id(variables["self"]), frame.f_back)
    running: ForwardPass = variables[_VARIABLE]
    return running


def _outermost_module_call() -> FrameType | None:
    outermost = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            outermost = frame
        frame = frame.f_back
    return outermost


def _join_or_start(module_id: int, calling_frame: FrameType | None) -> ForwardPass:
    caller = None if calling_frame is None else (calling_frame.f_code, calling_frame.f_lasti)
    latest: ForwardPass | None = getattr(_latest, "forward_pass", None)
    if latest is None or latest.caller != caller or module_id in latest.module_ids:
        latest = _latest.forward_pass = ForwardPass(caller)
    latest.module_ids.add(module_id)
    return latest
