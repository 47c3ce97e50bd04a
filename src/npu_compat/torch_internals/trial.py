"""The one way to try something on a card, and to carry on if the card refuses it.

torch_npu launches operators from a task queue on another thread. When a launch fails there, the next call raises,
whichever it is, and every later operator is dropped in silence. A plain `except` around card work can therefore catch
the error of earlier work, and leave the job running with no kernels. Catch `RefusedError` instead:

    try:
        with trial.on(x.device):
            agrees = torch.allclose(fused(x.detach()), expected)
    except trial.RefusedError as refusal:
        switch_off(f"the fused route raised {refusal}")

A trial waits for the card twice, so it belongs in a first call. Later calls run with no handler at all.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from npu_compat.torch_internals import capture

# After these errors the card cannot be trusted. The words are those of torch_npu's NPUQueue.cpp, and CANN's runtime
# numbers its faults, such as an AI Core exception, from 507000.
# https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/csrc/core/npu/NPUQueue.cpp#L323
_FATAL = re.compile(
    r"The process exits for this inner error|UCE ERROR|ECC ERROR|FORCE STOP|SUSPECT \w+ ERROR|HCCS LINK ERROR"
    r"|HCCL OP RETRY FAILED|error code is:? ?507\d\d\d"
)

_running: list[None] = []


class RefusedError(Exception):
    """The work of a trial raised, and the card is unharmed. `__cause__` is the error, and the text is its summary.

    `is_temporary` says that the same work may succeed later: memory was short, or a graph was being captured.
    """

    def __init__(self, reason: str, is_temporary: bool) -> None:
        super().__init__(reason)
        self.is_temporary = is_temporary


@contextlib.contextmanager
def on(device: torch.device) -> Iterator[None]:
    """Runs the block so that its operators raise at their call, and turns what it raises into `RefusedError`.

    An error of earlier work, and one that harms the card, propagates as it is. On a card the block has a stream of its
    own, and autograd returns to the stream of each forward operator. So give the block detached tensors, run any
    backward pass inside it, and keep none of its tensors.
    """
    if device.type != "npu":
        with _refusals():
            yield
        return
    if capture.is_capturing():
        raise RefusedError("a graph is being captured, which forbids waiting for the card", is_temporary=True)
    npu = sys.modules["torch_npu"].npu
    # Waiting for the whole card could deadlock with a receive that is pending on another stream.
    current = npu.current_stream(device)
    current.synchronize()
    stream = _stream_without_queue(current.device.index) or current
    with npu.device(device), npu.stream(stream):
        _running.append(None)
        try:
            with _refusals():
                yield
        finally:
            _running.pop()
            stream.synchronize()


def is_running() -> bool:
    """Whether a trial is open on a card. Autograd has threads of its own, so the answer covers every thread."""
    return bool(_running)


def is_fatal(error: BaseException) -> bool:
    """Whether the card cannot go on after this error, or after one that led to it. No handler may swallow it."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is each for each in seen):
        seen.append(link)
        link = link.__cause__ or link.__context__
    return any(_FATAL.search(str(each)) for each in seen)


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({first_line})"


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except RefusedError:
        raise
    except Exception as error:
        if is_fatal(error):
            raise
        # Compat: torch < 2.10. In its torch_npu, running out of memory is a plain RuntimeError.
        is_short_of_memory = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
        raise RefusedError(summary(error), is_temporary=is_short_of_memory) from error


@functools.cache
def _stream_without_queue(card: int) -> Any:
    """One stream serves all trials, because the allocator keeps a pool of memory for each stream."""
    # Compat: torch < 2.6. Where torch_npu lacks the class, a trial uses the queue, and a failed launch ends the job.
    stream_class = getattr(sys.modules["torch_npu"].npu.streams, "SyncLaunchStream", None)
    return stream_class and stream_class(card)
