"""Loads the graph back end when a program first asks for it, since importing the compiler takes seconds.

The back end is a patch that waits for torch_npu's graph trees. So if torch has renamed something that it needs,
`status()` says that it failed, and the program runs eagerly.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core import routes

_TREES = "torch_npu.npu._graph_tree"

backend: Callable[..., Any] | None = None


def load() -> Callable[..., Any] | None:
    """The back end, or None after a notice."""
    why = "the patch 'graph-backend' is off"
    if _TREES not in sys.modules:
        try:
            _import_trees()
        except (ImportError, AttributeError) as error:
            why = f"torch_npu's graph trees do not load ({error})"
    if backend is None:
        routes.fallback("eager", "npugraphs", f"the compiled code runs eagerly, not as NPU graphs, because {why}.")
    return backend


def _import_trees() -> None:
    """Older torch_npus store their trees under the same thread-local keys as torch's CUDA trees.

    The later import then frees the earlier one's dictionaries while they are in use, since `_stash_obj_in_tls` takes
    no reference. So torch's trees are imported first, and given the reference that they are about to lose.
    """
    # Compat: torch < 2.13. That release of torch_npu has keys of its own.
    # https://github.com/Ascend/pytorch/blob/v7.2.0-pytorch2.7.1/torch_npu/npu/_graph_tree.py#L268
    for stashed in vars(importlib.import_module("torch._inductor.cudagraph_trees").local).values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stashed))
    importlib.import_module(_TREES)
