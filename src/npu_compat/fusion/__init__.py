"""Finds RMS norms, rotary embedding and gated MLPs in any model by their formulas, and runs them on fused operators.

1. `classes` sees each subclass of ``nn.Module``, and `candidates` picks the few whose bytecode could hold a formula.
2. `definition` wraps such a function. A call on the CPU, or under a compiler, goes straight to the original.
3. At its first call on a card, `tracer` runs it on proxies. That gives its operators as a `graph`, and guards on
   everything else that it read. Code that does anything else, such as a clamp or a branch on a value, is refused.
4. `formulas` finds the parts of the graph that a fused operator computes.
5. `codegen` writes a function that tests the guards and runs the graph, with each part as a checked `Fusion`.

Steps 3 to 5 are imported at that first call, so a job that makes none does not pay for them.
"""

from __future__ import annotations

import functools
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.fusion import candidates, classes, definition, torch_norm
from npu_compat.patches.compile.passes import GRAPH_PASSES


def fuse_norms(edits: Edits) -> None:
    fuse(edits, definition.NORM)
    torch_norm.fuse(edits)


def fuse(edits: Edits, kind: str) -> None:
    edits.set_item(definition.ENABLED, kind, True)
    edits.set_item(GRAPH_PASSES, "fusion", _fuse_compiled)
    edits.on_undo(definition.forget)
    classes.watch(edits, functools.partial(candidates.FINDERS[kind], definition.Wrappers(edits, kind)))


def _fuse_compiled(module: Any) -> None:
    from npu_compat.fusion import compiled

    compiled.fuse(module)
