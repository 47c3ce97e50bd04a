"""Whether a graph is being captured.

A capture records kernels without running them. It refuses every read of a value from the card and every blocking copy
to it, and the graph knows its tensors only by address. Code that caches card tensors must therefore ask here.
"""

import sys

import torch

# For each capture that is open, what its graph must keep alive. The first list serves a capture that we did not see
# begin, and so is never released.
KEPT: list[list[object]] = [[]]


def is_capturing() -> bool:
    if torch.compiler.is_compiling():
        return False
    torch_npu = sys.modules.get("torch_npu")
    return torch_npu is not None and torch_npu.npu.is_initialized() and torch_npu.npu.is_current_stream_capturing()


def keep(cached: object) -> None:
    """Hold something from a cache for as long as the graph under capture lives, since the cache may drop it."""
    if is_capturing():
        KEPT[-1].append(cached)
