"""``torch.compile``: eager where the NPU has no working backend."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import hardware, routes
from npu_compat.core.edits import Edits


def apply(edits: Edits) -> None:
    edits.wrap(torch, "compile", _compile)


def _inductor_works(options: dict[str, Any] | None) -> bool:
    """On the NPU it writes Triton, which takes the triton-ascend build, unless the user chose another generator."""
    if hardware.is_emulated():
        return False
    chosen = (options or {}).get("npu_backend") or os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")
    triton = importlib.util.find_spec("triton")
    folders = (triton and triton.submodule_search_locations) or ()
    return chosen != "default" or any(os.path.isdir(os.path.join(folder, "backends", "ascend")) for folder in folders)


def _compile(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile_(model: Any = None, **settings: Any) -> Any:
        backend = settings.get("backend") or _default_backend()
        is_for_cuda = backend == "cudagraphs" or (
            backend == "inductor" and not _inductor_works(settings.get("options"))
        )
        if not is_for_cuda or settings.get("disable"):
            return original(model, **settings)
        if model is None:
            return functools.partial(compile_, **settings)
        if not callable(model):
            raise TypeError(f"torch.compile takes a function or a module, not {type(model).__name__}")
        routes.fallback(
            "eager",
            "torch.compile",
            f"torch.compile has no working {backend} backend on this NPU, so the code runs eagerly. "
            'To compile, install triton-ascend or pass backend="npu".',
        )
        # A module still gets the wrapper, since callers expect `_orig_mod` and its prefix in the state dict.
        return torch.compiler.disable(model) if isinstance(model, torch.nn.Module) else model

    return compile_


def _default_backend() -> Any:
    return getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
