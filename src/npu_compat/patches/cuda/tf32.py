"""torch's TF32 switches set HF32, which is the NPU's reduced-precision mode for float32.

The defaults agree: on for convolutions, and off for matrix products.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch_npu import npu

from npu_compat.core.edits import Edits

_C: Any = torch._C
_DEFAULTS = {"conv": True, "matmul": False}
_HAS_FP32_PRECISION = hasattr(_C, "_get_fp32_precision_getter")  # Compat: torch < 2.9. It lacks `fp32_precision`.


def _allows_tf32(kind: str) -> bool:
    if _HAS_FP32_PRECISION:  # The older getters raise once a program has used both kinds of switch.
        return bool(_C._get_fp32_precision_getter("cuda", kind) == "tf32")
    return bool(_C._get_cudnn_allow_tf32() if kind == "conv" else _C._get_cublas_allow_tf32())


def apply(edits: Edits) -> None:
    # Only a change is passed on, so a program's own `torch.npu.conv.allow_hf32 = ...` holds until the next change.
    passed_on = dict(_DEFAULTS)

    def pass_on(kind: str, allowed: bool) -> None:
        if allowed != passed_on[kind]:
            passed_on[kind] = allowed
            # Setting the option would start the card, before the program has chosen one.
            npu._lazy_call(functools.partial(setattr, getattr(npu, kind), "allow_hf32", allowed))

    def follow() -> None:
        for kind in _DEFAULTS:
            pass_on(kind, _allows_tf32(kind))

    def following(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        follow()
        return result

    setters = ["_set_cudnn_allow_tf32", "_set_cublas_allow_tf32", "_set_float32_matmul_precision"]
    for name in [*setters, "_set_fp32_precision_setter"] if _HAS_FP32_PRECISION else setters:
        edits.wrap_with(_C, name, following)
    # `cudnn.allow_tf32` is such a property, and holds the setter that it was made with.
    edits.wrap_with(torch.backends.ContextProp, "__set__", following)
    for kind, allowed in _DEFAULTS.items():
        edits.on_undo(functools.partial(pass_on, kind, allowed))
    follow()
