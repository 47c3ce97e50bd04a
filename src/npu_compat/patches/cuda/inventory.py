"""What becomes of each public name in ``torch.cuda``. A name not listed is torch_npu's of the same name, or refused."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

MODULES = (
    *("", "amp", "amp.common", "gds", "graphs", "green_contexts", "jiterator", "memory", "nccl", "nvtx", "profiler"),
    *("random", "sparse", "streams", "tunable"),
)

# Application code is answered for the NPU. Packages with an Ascend path are told that there is no CUDA.
QUESTIONS = {
    "is_available",
    "device_count",
    "is_initialized",
    "amp.amp_definitely_not_available",
    "amp.common.amp_definitely_not_available",
}

RENAMED = {"CUDAGraph": "NPUGraph"}

# These need no patch: they work on any device, or call something that is already translated.
KEPT = {
    *("CudaError", "DeferredCudaCallError", "cudaStatus", "has_half", "has_magma", "get_arch_list"),
    *("get_gencode_flags", "autocast", "custom_fwd", "custom_bwd", "GradScaler"),
}


@contextlib.contextmanager
def _nothing() -> Iterator[None]:
    yield


# These only steer NVIDIA's tools and libraries, so they can do nothing without changing a result.
NO_OPS: dict[str, Any] = {
    "profiler.start": lambda: None,
    "profiler.stop": lambda: None,
    "profiler.profile": _nothing,
    "tunable.enable": lambda val=True: None,
    "tunable.tuning_enable": lambda val=True: None,
    "tunable.record_untuned_enable": lambda val=True: None,
    "tunable.is_enabled": lambda: False,
    "tunable.tuning_is_enabled": lambda: False,
    "tunable.record_untuned_is_enabled": lambda: False,
}

# By submodule, the names that are in common use but not in its __all__.
UNLISTED = {
    "": ("_get_rng_state_offset", "_set_rng_state_offset", "_lazy_call"),
    "memory": ("_record_memory_history", "_snapshot", "_dump_snapshot", "_set_allocator_settings"),
    "nccl": ("version", "is_available"),
}

_SENSORS = "Read it from `npu-smi info`."
# The advice in the error for a refused name, keyed by that name or by its submodule.
REMEDIES = {
    "temperature": _SENSORS,
    "power_draw": _SENSORS,
    "clock_rate": _SENSORS,
    "memory_usage": _SENSORS,
    "list_gpu_processes": _SENSORS,
    "caching_allocator_enable": "Set PYTORCH_NO_NPU_MEMORY_CACHING=1 before the program starts.",
    "caching_allocator_disabled": "Set PYTORCH_NO_NPU_MEMORY_CACHING=1 before the program starts.",
    "CUDAPluggableAllocator": "Build the allocator against CANN, and load it with torch.npu.NPUPluggableAllocator.",
    "nccl": "Use torch.distributed, whose collectives run on HCCL.",
    "sparse": "Use dense tensors, or keep the sparse ones on the CPU.",
    "gds": "Load the file on the host, and move the tensors to the card.",
    "jiterator": "Write the formula with torch operators.",
    "tunable": "CANN chooses its own kernels; remove the call.",
}
DEFAULT_REMEDY = "It belongs to NVIDIA's runtime; remove the call or take a path without it."
