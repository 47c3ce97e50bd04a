"""Finds RMS norms, rotary embedding and gated MLPs in any model by their formulas, and runs them on fused operators.

1. `classes` sees each subclass of ``nn.Module``, and `candidates` picks the functions that could hold a formula.
2. `stubs` puts a stub in front of such a function's code. The stub offers each call to `hook`.
3. The first call on a card takes one of two ways. Neither changes the order of anything that a program can observe.
   - A function with no side effect is traced. `tracer` runs it on proxies, which allow only what is known to be pure,
     and that gives a `graph` of its operators with guards on all else that it read. `formulas` finds the parts that a
     fused operator computes, `codegen` writes the result as Python, and `recognise` compares that with the function.
   - A gated MLP calls submodules, which may do anything. So its own statements run, and `gates` replaces only the
     expression ``activation(gate) * up``.
4. Whatever is not known to be right keeps the user's code, and the run report says why.

The patches wait for the first use of a card, and step 3 is imported at its first call.
"""

from __future__ import annotations

import builtins
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.fusion import candidates, hook, kinds, stubs, torch_norm
from npu_compat.patches.compile.passes import GRAPH_PASSES


def fuse_norms(edits: Edits) -> None:
    fuse(edits, kinds.NORM)
    torch_norm.fuse(edits)


def fuse(edits: Edits, kind: str) -> None:
    edits.set_item(kinds.ENABLED, kind, True)
    edits.set_item(GRAPH_PASSES, "fusion", _fuse_compiled)
    edits.set_item(vars(builtins), stubs.HOOK, hook.serve)
    edits.on_undo(hook.forget)
    candidates.watch(edits, kind)


def _fuse_compiled(module: Any) -> None:
    from npu_compat.fusion import compiled

    compiled.fuse(module)
