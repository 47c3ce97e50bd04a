"""Megatron-LM's training scripts call `fused_kernels.load` as they start, which runs nvcc and then builds nothing."""

import sys

from npu_compat.core.edits import Edits


def apply(edits: Edits) -> None:
    # Compat: megatron-core < 0.17. Later releases have no such call.
    # https://github.com/NVIDIA/Megatron-LM/blob/core_v0.16.1/megatron/legacy/fused_kernels/__init__.py#L17
    edits.wrap(sys.modules["megatron.legacy.fused_kernels"], "load", lambda original: lambda args: None)
