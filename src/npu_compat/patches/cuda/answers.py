"""The ``torch.cuda`` names that need more than a call to torch_npu's."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch_npu import npu

from npu_compat.core import routes
from npu_compat.patches.devices.translation import to_npu
from npu_compat.processes import allocator


def is_available() -> bool:
    # Unlike torch.npu.is_available(), this asks the driver only, so the visible cards can still be chosen after it.
    return bool(npu.device_count())


def get_device_capability(device: Any = None) -> tuple[int, int]:
    """Gates for bf16 and FlashAttention-2 ask for 8.0; those for FP8 and Hopper's kernels ask for more."""
    npu.get_device_name(to_npu(device))  # Refuses a card that is not there.
    return (8, 0) if npu.is_bf16_supported() else (7, 0)


class DeviceProperties:
    """torch_npu's properties, with the fields filled in that it leaves None and that feature checks read."""

    def __init__(self, device: Any = None) -> None:
        self._index = npu.utils._get_device_index(to_npu(device), optional=True)
        self._real = npu.get_device_properties(self._index)
        self.major, self.minor = get_device_capability(device)
        # Compat: torch < 2.6. Its torch_npu does not report the number of cores, and callers divide by it.
        self.multi_processor_count = getattr(self._real, "cube_core_num", None) or 1
        # An NPU has no warps. Callers compute with these three, so they are an A100's, like the capability.
        self.warp_size, self.max_threads_per_multi_processor, self.regs_per_multiprocessor = 32, 2048, 65536
        self.is_integrated = self.is_multi_gpu_board = 0
        self.gcnArchName = self._real.name  # On NVIDIA cards too, this is the card's name.

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceProperties) and self._index == other._index

    def __hash__(self) -> int:
        return hash(self._index)

    def __repr__(self) -> str:
        return repr(self._real)


def get_device_properties(device: Any = None) -> DeviceProperties:
    return DeviceProperties(device)


def device_memory_used(device: Any = None) -> int:
    free, total = npu.mem_get_info(to_npu(device))
    return int(total - free)


def set_allocator_settings(env: str) -> None:
    """Which options torch_npu can change in a running process depends on its release: some, one, or none."""

    def accepts(options: str) -> bool:
        try:
            npu.memory._set_allocator_settings(options)
        except (AttributeError, RuntimeError):
            return False
        return True

    def change() -> None:
        kept, dropped = allocator.sift(env)
        if kept and not accepts(",".join(kept.values())):
            expandable = kept.pop("expandable_segments", None)
            dropped += [expandable] if expandable and not accepts(expandable) else []
            dropped += kept.values()
        if dropped:
            why = (
                f"the allocator cannot take {'; '.join(dropped)} in a running process. "
                "Set its options in PYTORCH_CUDA_ALLOC_CONF before the card starts."
            )
            routes.fallback("costly", "allocator settings", why)

    npu._lazy_call(change)


class _DefaultGenerators(Sequence[torch.Generator]):
    """A live view of npu.default_generators, a tuple that torch_npu replaces when the card starts."""

    def __getitem__(self, index: Any) -> Any:
        return npu.default_generators[index]

    def __len__(self) -> int:
        return len(npu.default_generators)


def _graph_class() -> type:
    class graph(npu.graph):  # type: ignore[misc]
        """npu.graph with CUDA's signature, whose first and fourth parameters differ from torch_npu's."""

        def __init__(
            self, cuda_graph: Any, pool: Any = None, stream: Any = None, capture_error_mode: str = "global", **more: Any
        ) -> None:
            super().__init__(cuda_graph, pool=pool, stream=stream, capture_error_mode=capture_error_mode, **more)

    return graph


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.ids: list[int] = []


_open = _OpenRanges()


def range_start(msg: str) -> int:
    return int(npu.mstx.range_start(msg or " ") or 0)


def range_end(range_id: int) -> None:
    if range_id:  # Zero while no profiler is listening.
        npu.mstx.range_end(range_id)


def range_push(msg: str) -> int:
    _open.ids.append(range_start(msg))
    return len(_open.ids) - 1


def range_pop() -> int:
    if not _open.ids:
        return -1
    range_end(_open.ids.pop())
    return len(_open.ids)


@contextlib.contextmanager
def _range(msg: str, *args: Any, **kwargs: Any) -> Iterator[None]:
    range_push(msg.format(*args, **kwargs))
    try:
        yield
    finally:
        range_pop()


ANSWERS: dict[str, Any] = {
    "is_available": is_available,
    "amp.common.amp_definitely_not_available": lambda: not is_available(),
    "amp.amp_definitely_not_available": lambda: not is_available(),
    "get_device_capability": get_device_capability,
    "get_device_properties": get_device_properties,
    "is_bf16_supported": lambda including_emulation=True: npu.is_bf16_supported(),
    "is_tf32_supported": lambda: npu.is_bf16_supported(),  # HF32 came with the same chips as bf16.
    "_lazy_call": lambda callable, **kwargs: npu._lazy_call(callable),
    "_set_allocator_settings": set_allocator_settings,
    "device_memory_used": device_memory_used,
    "default_generators": _DefaultGenerators(),
    "get_stream_from_external": lambda data_ptr, device=None: npu.ExternalStream(data_ptr, to_npu(device)),
    "nccl.is_available": lambda tensors: False,  # torch.cuda.comm then falls back to plain copies.
    "nccl.version": lambda: (2, 10, 0),  # The first NCCL with bf16 and AVG, which gates ask for and HCCL has.
    "nvtx.range_start": range_start,
    "nvtx.range_end": range_end,
    "nvtx.range_push": range_push,
    "nvtx.range_pop": range_pop,
    "nvtx.range": _range,
    "nvtx.mark": lambda msg: npu.mstx.mark(msg or " "),
}
# Compat: torch < 2.13. Its torch_npu may lack these. Without an answer, the name raises an error that says so.
if hasattr(npu, "graph"):
    ANSWERS["graph"] = _graph_class()
if not hasattr(npu, "ExternalStream"):
    del ANSWERS["get_stream_from_external"]
