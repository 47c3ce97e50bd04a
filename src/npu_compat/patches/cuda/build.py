"""Two things that only a CUDA build of torch has: a CUDA version, and the functions ``torch._C._cuda_*``."""

from __future__ import annotations

import dis
import sys
from types import FrameType
from typing import Any

import torch

from npu_compat.core import callers
from npu_compat.core.edits import Edits

# Gates for bf16 and FlashAttention-2 ask for 11.0 to 12.0. torch 2.7 on PyPI is built with this release.
_VERSION = "12.6"


def patch_version(edits: Edits) -> None:
    true_version = torch.version.cuda

    def look_up(name: str) -> Any:
        if name != "cuda":
            raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
        return _VERSION if callers.sees_cuda_version() else true_version

    edits.remove_item(vars(torch.version), "cuda")
    edits.set(torch.version, "__getattr__", look_up)


def explain_missing_functions(edits: Edits) -> None:
    def look_up(name: str) -> Any:
        message = f"module 'torch._C' has no attribute {name!r}"
        if not name.startswith("_cuda_"):
            raise AttributeError(message)
        frame = sys._getframe(1)
        # In `from torch._C import name`, Python would replace an AttributeError, and lose the advice.
        is_import = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"
        raise (ImportError if is_import else AttributeError)(f"{message}. {_advice(frame)}")

    edits.set(torch._C, "__getattr__", look_up)


def _advice(frame: FrameType | None) -> str:
    package = callers.package_outside_torch(frame)
    cause = f"npu_compat: {package or 'this code'} needs NVIDIA's runtime here, which an NPU does not have."
    if package in (None, "__main__") or not callers.IS_APPLICATION[package]:
        return f"{cause} Switch off the feature that needs it."
    return (
        f"{cause} It is told that the NPU is a CUDA device. To tell it the truth, so that it can take another path, "
        f"add it to NPU_COMPAT_NATIVE, as in NPU_COMPAT_NATIVE={package}."
    )
