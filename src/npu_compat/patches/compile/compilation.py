"""``torch.compile`` where inductor cannot run: NPU graphs if CUDA graphs were asked for, and otherwise eager."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import hardware, routes
from npu_compat.core.edits import Edits
from npu_compat.core.installed import has_triton_ascend
from npu_compat.patches.compile import graph_loader


def apply(edits: Edits) -> None:
    edits.wrap(torch, "compile", _compile)


def _inductor_works(options: dict[str, Any]) -> bool:
    """On the NPU inductor writes Triton, which needs triton-ascend, unless the user chose another code generator."""
    if hardware.is_emulated():
        return False
    chosen = options.get("npu_backend") or os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")
    return chosen != "default" or has_triton_ascend()


def _compile(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile_(model: Any = None, **settings: Any) -> Any:
        backend, options = settings.get("backend") or _default_backend(), settings.get("options") or {}
        is_for_cuda = backend == "cudagraphs" or (backend == "inductor" and not _inductor_works(options))
        if not is_for_cuda or settings.get("disable"):
            return original(model, **settings)
        if model is None:
            return functools.partial(compile_, **settings)
        if not callable(model):
            raise TypeError(f"torch.compile takes a function or a module, not {type(model).__name__}")
        if backend == "cudagraphs" or settings.get("mode") == "reduce-overhead" or options.get("triton.cudagraphs"):
            npugraphs = graph_loader.load()
            if npugraphs is None:
                return torch.compiler.disable(model)
            # fullgraph is dropped, since code that is one graph on CUDA may break at something of torch_npu's.
            return original(model, backend=npugraphs, dynamic=settings.get("dynamic"))
        if isinstance(model, torch.nn.Module):
            _announce_eager()
            return torch.compiler.disable(model)  # Callers expect `_orig_mod`, and its prefix in the state dict.
        return _announcing(model)

    return compile_


def _announcing(function: Callable[..., Any]) -> Callable[..., Any]:
    """The notice waits for the first call, since libraries decorate functions that most programs never run."""
    is_announced = False

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_announced
        if not torch.compiler.is_compiling() and not is_announced:
            is_announced = True
            _announce_eager()
        return function(*args, **kwargs)

    return run


def _announce_eager() -> None:
    routes.fallback(
        "eager",
        "torch.compile",
        "torch.compile has no working inductor backend on this NPU, so the code runs eagerly. To compile, install "
        'triton-ascend. To replay NPU graphs without it, pass mode="reduce-overhead".',
    )


def _default_backend() -> Any:
    return getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
