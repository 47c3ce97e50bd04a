"""Running out of memory raises ``torch.OutOfMemoryError``, which programs catch to retry with a smaller batch."""

from __future__ import annotations

import torch
import torch_npu
from torch_npu import npu

from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.core.table import Skip


# Compat: torch < 2.10. Its torch_npu raises a plain RuntimeError, but first calls each observer, which may raise.
# https://github.com/Ascend/pytorch/blob/v7.2.0-pytorch2.7.1/torch_npu/csrc/core/npu/NPUCachingAllocator.cpp#L1399
def apply(edits: Edits) -> None:
    if not predates("torch", (2, 10)):
        raise Skip("this torch_npu raises that error itself")
    if npu.get_allocator_backend() != "native":
        raise Skip("the program has an allocator of its own")
    is_on = [True]  # An observer cannot be removed.
    edits.on_undo(is_on.clear)

    def observer(card: int, wanted: int, limit: int, free: int) -> None:
        if is_on:
            allocated, reserved = npu.memory_allocated(card), npu.memory_reserved(card)
            raise torch.OutOfMemoryError(
                f"NPU out of memory. Tried to allocate {_size(wanted)} (NPU {card}; {_size(limit)} allowed; "
                f"{_size(allocated)} already allocated; {_size(free)} free; {_size(reserved)} reserved by PyTorch)"
            )

    torch_npu._C._npu_attach_out_of_memory_observer(observer)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"
