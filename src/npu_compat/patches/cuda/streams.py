"""What CUDA's streams offer and torch_npu's lack: priorities, and the streams of a card that is not yet in use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch_npu
from torch_npu import npu

from npu_compat.core.edits import Edits

# torch_npu has two pools of streams, and any negative priority selects the urgent one.
# https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/csrc/core/npu/NPUStream.cpp#L506
_LEAST, _GREATEST = 0, -1


def apply(edits: Edits) -> None:
    for name in ("_npu_getCurrentStream", "_npu_getDefaultStream"):
        edits.wrap(torch_npu._C, name, _starting_the_card)
    urgent: set[tuple[int, int]] = set()
    construct = npu.Stream.__new__

    def new(cls: type, device: Any = None, priority: int = 0, **kwargs: Any) -> Any:
        stream = construct(cls, device, priority, **kwargs)
        if priority < _LEAST:
            urgent.add((stream.device_index, stream.stream_id))
        return stream

    def priority(stream: Any) -> int:
        return _GREATEST if (stream.device_index, stream.stream_id) in urgent else _LEAST

    edits.set(npu.Stream, "__new__", staticmethod(new))
    edits.set(npu.Stream, "priority", property(priority))
    edits.set(npu.Stream, "priority_range", staticmethod(lambda: (_LEAST, _GREATEST)))


def _starting_the_card(original: Callable[[int], Any]) -> Callable[[int], Any]:
    """torch_npu creates only the current card's default stream. For another card it raises, or gives a null stream."""
    # https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/csrc/core/npu/NPUStream.cpp#L523
    started: set[int] = set()

    def stream_of(index: int) -> Any:
        if index not in started:
            with npu.device(index):
                original(index)
            started.add(index)
        return original(index)

    return stream_of
