"""``torch.func.grad``, ``jvp`` and forward-mode AD, which most of torch_npu's own autograd kernels do not support.

Some of those kernels raise an error, and some drop the tangent in silence. While such a transform is at work, torch's
generic kernels take their place.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, registry

# The kernels of the first three serve transforms. torch's recurrent layers need fused cells that an NPU lacks.
_LEFT_ALONE = ("matmul_backward", "gather", "contiguous", "lstm", "gru", "_thnn")


def apply(edits: Edits) -> None:
    generic_kernels, lock = Edits(), threading.Lock()
    edits.on_undo(generic_kernels.undo)
    depth = 0

    def change_depth(step: int) -> None:
        nonlocal depth
        with lock:
            depth = max(depth + step, 0)
            if depth == 0:
                generic_kernels.undo()
            elif generic_kernels.is_empty():
                _register(generic_kernels)

    def counting(step: int, original: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            change_depth(step)
            return result

        return counted

    change_depth(_running_transforms())  # This patch waits for the first use of a card, which may be inside one.
    grad_levels = eager_transforms, "_grad_increment_nesting", "_grad_decrement_nesting"
    for owner, enter, leave in (_dual_level_functions(), grad_levels):
        edits.wrap(owner, enter, functools.partial(counting, 1))
        edits.wrap(owner, leave, functools.partial(counting, -1))


def _dual_level_functions() -> tuple[object, str, str]:
    """The functions through which both eager code and compiled graphs enter and leave forward-mode AD."""
    predispatch = getattr(torch._functorch, "predispatch", None)  # torch imports it with torch.func.
    if hasattr(predispatch, "_enter_dual_level_impl"):
        return predispatch, "_enter_dual_level_impl", "_exit_dual_level_impl"
    return torch._C, "_enter_dual_level", "_exit_dual_level"  # Compat: torch < 2.13.


def _running_transforms() -> int:
    functorch: Any = torch._C._functorch
    kinds = [interpreter.key() for interpreter in functorch.get_interpreter_stack() or ()]
    return kinds.count(functorch.TransformType.Grad) + (forward_ad._current_level >= 0)


def _register(edits: Edits) -> None:
    for operator, kernel in _generic_kernels():
        with contextlib.suppress(registry.OccupiedError):  # Another patch has a kernel there, which serves transforms.
            registry.add_kernel(edits, operator, registry.AUTOGRAD, kernel, replaces=True)


@functools.cache
def _generic_kernels() -> list[tuple[Any, Callable[..., Any]]]:
    names = {"matmul", *dispatcher.names_with_a_kernel("aten", registry.AUTOGRAD)}
    operators = [dispatcher.find(name) for name in names if not name.startswith(_LEFT_ALONE)]
    kernels = [(operator, registry.generic_kernel(operator, registry.AUTOGRAD)) for operator in operators]
    return [(operator, kernel) for operator, kernel in kernels if kernel and not dispatcher.out_names(operator)]
