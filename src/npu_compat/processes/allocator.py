"""Which of the CUDA allocator's options the installed torch_npu accepts. It raises on any other."""

from __future__ import annotations

import functools
import importlib.machinery
import mmap
import os
import re
import sys
from collections.abc import Callable

from npu_compat.ascend.limits import NOT_WITH_EXPANDABLE_SEGMENTS
from npu_compat.core import routes
from npu_compat.processes import derived

_CUDA, _ANY_DEVICE, _NPU = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"
_IN_EVERY_RELEASE = ("expandable_segments", *NOT_WITH_EXPANDABLE_SEGMENTS)
_IN_LATER_RELEASES = (
    *("roundup_power2_divisions", "max_non_split_rounding_mb", "large_segment_size_mb", "per_process_memory_fraction"),
    *("pinned_use_background_threads", "pinned_reserve_segment_size_mb", "pinned_max_round_threshold_mb"),
    "pinned_max_cached_size_mb",
)
_IN_SOME_RELEASES_FOR_ASCEND_ONLY = (
    *("base_addr_aligned_kb", "page_size", "segment_size_mb", "multi_stream_lazy_reclaim"),
    *("pin_memory_expandable_segments", "pinned_mem_register"),
)
# A CPU build of torch also parses the CUDA variable, and raises on these options, which only its CUDA build defines.
_UNKNOWN_TO_TORCH = ("per_process_memory_fraction", "pinned_reserve_segment_size_mb")
_OPTION = re.compile(r"(?:[^,\[]|\[[^\]]*\]?)+")  # A value may be a bracketed list, with commas.


@functools.cache
def library_knows(word: str) -> bool:
    """Whether torch_npu's library holds this option's name. torch_npu itself cannot be asked before a card starts."""
    spec = getattr(sys.modules.get("torch_npu"), "__spec__", None)
    spec = spec or importlib.machinery.PathFinder.find_spec("torch_npu")
    if spec is None or spec.origin is None:
        return False
    try:
        with (
            open(os.path.join(os.path.dirname(spec.origin), "lib", "libtorch_npu.so"), "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
        ):
            return library.find(f"\0{word}\0".encode()) >= 0
    except (OSError, ValueError):
        return False


def _is_accepted(key: str) -> bool:
    return key in _IN_EVERY_RELEASE or (key in _IN_LATER_RELEASES and library_knows(key))


def sift(value: str, is_accepted: Callable[[str], bool] = _is_accepted) -> tuple[dict[str, str], list[str]]:
    """The options to keep, by key, and why each of the others goes."""
    options = {option.partition(":")[0]: option for option in _OPTION.findall("".join(value.split()))}
    expandable = options.get("expandable_segments") == "expandable_segments:True"
    kept, dropped = {}, []
    for key, option in options.items():
        if option == "backend:native":  # torch_npu has no other allocator backend.
            continue
        if not is_accepted(key):
            dropped.append(f"{option} (this torch_npu has no such option)")
        elif expandable and key in NOT_WITH_EXPANDABLE_SEGMENTS:
            dropped.append(f"{option} (torch_npu refuses it beside expandable_segments:True)")
        else:
            kept[key] = option
    return kept, dropped


def _accepted_for_any_device(key: str) -> bool:
    return _is_accepted(key) or key in _IN_SOME_RELEASES_FOR_ASCEND_ONLY


def carry_over() -> str | None:
    """The value for PYTORCH_NPU_ALLOC_CONF, if it needs one."""
    read_by_torch_npu = _ANY_DEVICE in os.environ and library_knows(_ANY_DEVICE)
    source = _ANY_DEVICE if os.environ.get(_ANY_DEVICE) or _CUDA not in os.environ else _CUDA
    kept, dropped = sift(os.environ[source], _accepted_for_any_device if source == _ANY_DEVICE else _is_accepted)
    # putenv changes what C++ reads and leaves os.environ as the script wrote it.
    if _CUDA in os.environ:
        for_torch = sift(os.environ[_CUDA])[0]
        os.putenv(_CUDA, ",".join(option for key, option in for_torch.items() if key not in _UNKNOWN_TO_TORCH))
    if read_by_torch_npu:
        os.putenv(_ANY_DEVICE, ",".join(kept.values()))
    if dropped and not derived.chosen_by_user(_NPU):
        routes.fallback("changed", source, f"{source} is carried over without {'; '.join(dropped)}.")
    # A torch_npu that reads the device-neutral variable raises if its own is set too.
    # https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/csrc/core/npu/NPUAllocatorConfig.cpp#L52
    return None if read_by_torch_npu else ",".join(kept.values()) or None
