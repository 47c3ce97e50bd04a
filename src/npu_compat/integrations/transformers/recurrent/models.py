"""Finds the modeling files with recurrent layers, and routes their calls on a card. Other calls run as before."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import CellType, ModuleType
from typing import Any

from torch import Tensor, nn

from npu_compat import standins
from npu_compat.core.edits import Edits
from npu_compat.fusion import classes
from npu_compat.integrations.transformers.attention import call_hook, model_call
from npu_compat.integrations.transformers.recurrent import functions, mixers, samples
from npu_compat.torch_internals.cards import on_card

_DECORATOR = "use_kernel_func_from_hub_with_fallback"
# These give a kernel's name, and the name of the modeling file's own version of it. The second finds convolutions that
# belong to no package. They too reach along the row, so a file is served only if we have every kernel that is found.
_DECORATED = (
    re.compile(rf'^@{_DECORATOR}\(\s*"(\w+)",\s*"(?:fla|causal_conv1d|mamba_ssm)"[^)]*\)\s*def (\w+)', re.M),
    re.compile(r'^@use_kernel_forward_from_hub\("(\w+conv1d_fn)"\)\s*def (\w+)', re.M),
)


def serve(edits: Edits) -> None:
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel

    def visit(cls: type) -> None:
        # A file defines its layers before its last model class, so each model class prompts another look.
        modeling = sys.modules.get(cls.__module__) if issubclass(cls, base) else None
        if modeling is not None and (_serve_functions(edits, modeling) or mixers.serve(edits, modeling)):
            model_call.serve_recurrent_layers(edits, modeling)
            # A model with a head reaches its layers through one of these.
            if cls.__name__.endswith("Model") and "forward" in vars(cls):
                edits.wrap(cls, "forward", call_hook.recording_direct_calls)

    classes.watch(edits, visit)


def _serve_functions(edits: Edits, modeling: ModuleType) -> bool:
    """Whether the file has functions that stand for the three packages' kernels, and we have them all."""
    namespace = vars(modeling)
    if _DECORATOR not in namespace:
        return False
    try:
        source = inspect.getsource(modeling)
    except (OSError, TypeError):  # A notebook has no file to read.
        return False
    found = [match for pattern in _DECORATED for match in pattern.findall(source)]
    if not found or any(kernel not in functions.BY_NAME for kernel, _ in found):
        return False
    served = {name: namespace[name] for _, name in found if name in namespace}

    def is_intact() -> bool:
        return all(namespace[name] is function for name, function in served.items())

    for kernel, name in found:
        if name not in served:
            continue
        # With the `kernels` package the name is a module, which pickles by that name and tries Hub kernels first.
        cell = _cell_of_function(served[name]) if isinstance(served[name], nn.Module) else None
        theirs = served[name] if cell is None else cell.cell_contents
        if hasattr(theirs, "_npu_compat_route"):
            continue
        ours = functions.BY_NAME[kernel]
        route = _routed(theirs, ours, ours is functions.gated_delta_rule and _has_real_fla(), is_intact)
        if cell is None:
            edits.set(modeling, name, route)
            served[name] = route
        else:
            cell.cell_contents = route
            edits.on_undo(functools.partial(setattr, cell, "cell_contents", theirs))
    return True


def _cell_of_function(wrapper: nn.Module) -> CellType | None:
    """Where the `kernels` package keeps the function that it has wrapped in a module."""
    forward: Any = type(wrapper).forward
    return dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)).get("func")


def _has_real_fla() -> bool:
    """transformers has imported fla by now. A real one is importable only if it has kernels for the card."""
    file = getattr(sys.modules.get("fla"), "__file__", None)
    return file is not None and not file.startswith(standins.__path__[0])


def _routed(theirs: Any, ours: Callable[..., Any], prefers_theirs: bool, is_intact: Callable[[], bool]) -> Any:
    def route(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        if not on_card(x) or type(x) is not Tensor:
            return theirs(*args, **kwargs)
        is_told = any(kwargs.get(name) is not None for name in samples.KEYWORDS)
        # A framework's own kernel may not know of the samples that we would find, so we must not claim to part them.
        if not is_told and not is_intact():
            return theirs(*args, **kwargs)
        if prefers_theirs and (samples.find(x, kwargs) is None or kwargs.get("cu_seqlens") is not None):
            return theirs(*args, **kwargs)
        return ours(*args, **kwargs)

    functools.update_wrapper(route, theirs, updated=())
    route._npu_compat_route = True  # type: ignore[attr-defined]
    return route
