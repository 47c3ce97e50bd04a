"""Whether a graph is being captured.

A capture records kernels without running them. It refuses every read of a value from the card and every blocking copy
to it, and the graph knows its tensors only by address. Code that caches card tensors must therefore ask here.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import _python_dispatch

_Function = TypeVar("_Function", bound=Callable[..., Any])

# For each capture that is open, the host memory that its graph reads. The first list serves a capture that we did not
# see begin, and so is never released.
KEPT: list[list[Tensor]] = [[]]


def is_capturing() -> bool:
    if torch.compiler.is_compiling():
        return False
    torch_npu = sys.modules.get("torch_npu")
    return torch_npu is not None and torch_npu.npu.is_initialized() and torch_npu.npu.is_current_stream_capturing()


def to_device(constant: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor. A graph can copy only from pinned memory, and does so again at each replay."""
    if device.type == "cpu" or not is_capturing():
        return constant.to(device)
    KEPT[-1].append(constant.pin_memory())
    return KEPT[-1][-1].to(device, non_blocking=True)


@contextlib.contextmanager
def filling_a_cache() -> Iterator[None]:
    """For card work whose result later calls reuse.

    Dispatch modes do not see it, since selective checkpointing needs the same operators from a call that fills a cache
    and from one that finds it filled. It makes no inference tensor, which a later call could not save for backward.
    """
    with _python_dispatch._disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def cache(size: int) -> Callable[[_Function], _Function]:
    """An `lru_cache` for values that hold card tensors, which a capture bypasses.

    A tensor made in a capture has no values until the replay, and a cached one may be freed before the replay.
    """

    def decorate(function: _Function) -> _Function:
        cached: Any = functools.lru_cache(size)(filling_a_cache()(function))

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return (function if is_capturing() else cached)(*args)

        return cast(_Function, call)

    return decorate
