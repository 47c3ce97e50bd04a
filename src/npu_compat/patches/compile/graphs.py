"""What has to happen around torch_npu's graph capture and replay, which ``torch.cuda.CUDAGraph`` already names."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch_npu

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import capture


def apply(edits: Edits) -> None:
    edits.wrap_with(torch_npu.npu.NPUGraph, "capture_begin", _capture_begin)
    edits.wrap_with(torch_npu.npu.NPUGraph, "capture_end", _capture_end)
    edits.wrap_with(torch_npu.npu.NPUGraph, "replay", _replay)
    # Compat: torch < 2.12. It has no torch.accelerator.Graph, and 2.5 has no torch.accelerator.
    if hasattr(getattr(torch, "accelerator", None), "Graph"):
        edits.wrap_with(vars(torch.accelerator)["Graph"], "replay", _replay)
    edits.set(torch.compiler, "cudagraph_mark_step_begin", _marking_both(torch.compiler.cudagraph_mark_step_begin))


def _capture_begin(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    # With internal formats on, as they are on an A2 up to torch_npu 2.9, op-plugin runs convolutions through
    # aclop, which cannot be captured.
    self._had_internal_formats = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"
    _allow_internal_formats(self, False)
    try:
        original(self, *args, **kwargs)
    except BaseException:
        _allow_internal_formats(self, True)
        raise
    self._pinned_constants = []
    capture.KEPT.append(self._pinned_constants)


def _capture_end(original: Callable[..., None], self: Any) -> None:
    try:
        original(self)
    finally:
        capture.KEPT[:] = [kept for kept in capture.KEPT if kept is not vars(self).get("_pinned_constants")]
        _allow_internal_formats(self, True)


def _allow_internal_formats(graph: Any, allowed: bool) -> None:
    if vars(graph).get("_had_internal_formats"):
        torch_npu.npu.config.allow_internal_format = allowed


def _replay(original: Callable[..., None], self: Any) -> None:
    original(self)
    # A replay writes to tensors without counting a version, so what attention has read from them is stale.
    if host_copies := sys.modules.get("npu_compat.attention.host_copies"):
        host_copies.invalidate_all()


def _marking_both(original: Callable[[], None]) -> Callable[[], None]:
    def cudagraph_mark_step_begin() -> None:
        """Indicates that a new iteration of inference or training is about to begin."""
        original()
        trees = sys.modules.get("torch_npu.npu._graph_tree")
        if trees:  # torch_npu's graphs count their own steps.
            # Compat: torch < 2.6. Only the trees themselves have the function.
            (getattr(torch.compiler, "npugraph_mark_step_begin", None) or trees.mark_step_begin)()

    return cudagraph_mark_step_begin
