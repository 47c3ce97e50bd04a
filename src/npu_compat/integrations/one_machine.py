"""Keeps a project from finding both a GPU and an NPU, which would make it mix its CUDA and Ascend paths."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core import callers
from npu_compat.core.edits import Edits


def hide_the_npu(edits: Edits, module: str, question: str) -> None:
    """Answers "no" when one of `packages.CUDA_ONLY` asks for an NPU. Everyone else gets the true answer."""
    edits.wrap(sys.modules[module], question, _by_who_asks)


def _by_who_asks(original: Any) -> Callable[..., bool]:
    def is_available(*args: Any, **kwargs: Any) -> bool:
        if not original(*args, **kwargs):
            return False
        import torch

        if torch.compiler.is_compiling():  # Dynamo cannot trace a look at the stack.
            return True
        return not callers.is_cuda_only()

    if hasattr(original, "cache_clear"):
        vars(is_available)["cache_clear"] = original.cache_clear
    return is_available


def hide_nvidia_smi_from_verl(edits: Edits) -> None:
    """verl takes its NVIDIA platform wherever `nvidia-smi` runs, and the layer supplies that command."""
    # https://github.com/verl-project/verl/blob/1dda039/verl/plugin/platform/platform_cuda.py#L48
    module = sys.modules["verl.plugin.platform.platform_cuda"]

    def asking_torch_only(original: Any, platform: Any, use_smi_check: bool = False) -> bool:
        return bool(original(platform, use_smi_check and callers.IS_APPLICATION[module.__name__]))

    edits.wrap_with(module.PlatformCUDA, "is_platform_available", asking_torch_only)
