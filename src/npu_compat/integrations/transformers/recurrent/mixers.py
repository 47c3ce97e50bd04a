"""Sends a recurrent layer on a card down the path that transformers wrote for CUDA's kernels.

The files served here choose that path once, as they are imported, and only for a device whose type is "cuda".
"""

# Compat: transformers < 5.27. That release decorates a function for each kernel, and 5.12 did not yet.

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from npu_compat.attention import tracing
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.integrations.transformers.recurrent import functions, samples
from npu_compat.torch_internals.cards import on_card
from npu_compat.torch_internals.module_hooks import HOOKS, is_hooked

_CONVOLUTIONS = {"causal_conv1d_fn": functions.causal_conv1d_fn, "causal_conv1d_update": functions.causal_conv1d_update}
# A gated delta layer keeps its kernels in these attributes.
_DELTA_KERNELS = {
    **_CONVOLUTIONS,
    "chunk_gated_delta_rule": functions.gated_delta_rule,
    "recurrent_gated_delta_rule": functions.gated_delta_rule,
}
# The path for CUDA reads these submodules' weights in place of calling them. Jamba calls `dt_proj`, without its bias.
_BYPASSED = {"conv1d": nn.Conv1d, "conv": nn.Conv1d, "dt_proj": nn.Linear}


class _Overlay:
    """A layer with some attributes replaced. The layer itself stays as it is, for other threads, copies and pickles."""

    def __init__(self, layer: nn.Module, replaced: dict[str, Any]) -> None:
        self._layer, self._replaced = layer, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._layer, name)


def serve(edits: Edits, modeling: ModuleType) -> bool:
    """Whether the file has such layers."""
    namespace = vars(modeling)
    if not modeling.__name__.startswith("transformers.") or namespace.keys().isdisjoint(
        ("causal_conv1d_fn", "_causal_conv1d_cache", "selective_state_update", "lazy_load_kernel")
    ):
        return False
    is_served = False
    for cls in list(namespace.values()):
        if not (isinstance(cls, type) and cls.__module__ == modeling.__name__ and "forward" in vars(cls)):
            continue
        if hasattr(vars(cls)["forward"], "_npu_compat_route"):
            is_served = True
        elif "cuda_kernels_forward" in vars(cls) or _DELTA_KERNELS.keys() <= set(_names_in(vars(cls)["forward"])):
            edits.wrap(cls, "forward", lambda original, cls=cls: _routed(edits, namespace, cls, original))  # type: ignore[misc]
            _drop_advice_to_install(edits, logging.getLogger(modeling.__name__))
            is_served = True
    return is_served


def _names_in(function: Callable[..., Any]) -> tuple[str, ...]:
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def _drop_advice_to_install(edits: Edits, logger: logging.Logger) -> None:
    """Each new layer would say that it falls back to slow code, which is untrue on a card."""

    def is_kept(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("The fast path is not available")

    logger.addFilter(is_kept)
    edits.on_undo(lambda: logger.removeFilter(is_kept))


def _supply_kernels(edits: Edits, namespace: dict[str, Any]) -> None:
    """Only `cuda_kernels_forward` calls these names. Some releases reset them whenever they build a layer."""
    for name in (*_CONVOLUTIONS, "mamba_chunk_scan_combined", "selective_scan_fn", "selective_state_update"):
        if namespace.get(name) is None:
            edits.set_item(namespace, name, functions.BY_NAME[name])
    if namespace.get("_causal_conv1d_cache", ()) in (None, (None, None)):
        edits.set_item(namespace, "_causal_conv1d_cache", (functions.causal_conv1d_update, functions.causal_conv1d_fn))


def _routed(edits: Edits, namespace: dict[str, Any], cls: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    for_cuda = vars(cls).get("cuda_kernels_forward")
    known = set(inspect.signature(for_cuda or original).parameters)

    source = re.sub("#.*", "", inspect.getsource(for_cuda or original))  # A comment of Jamba's names `dt_proj.weight`.
    uncalled = {name for name in _BYPASSED if f"self.{name}.weight" in source}

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        # The path for CUDA branches on values, which one compiled graph cannot hold.
        if not on_card(x) or type(x) is not Tensor or tracing.is_tracing_one_graph():
            return original(self, *args, **kwargs)
        return on_kernels(self, x, args, kwargs)

    @tracing.never_traced
    def on_kernels(self: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _may_bypass_submodules(self, uncalled, x, kwargs):
            return original(self, *args, **kwargs)
        if for_cuda is None:
            kernels = (getattr(self, name) for name in _DELTA_KERNELS)
            is_own = all(kernel is None or getattr(kernel, "__module__", "") == cls.__module__ for kernel in kernels)
            return original(_Overlay(self, _DELTA_KERNELS) if is_own else self, *args, **kwargs)
        _supply_kernels(edits, namespace)
        args = args or (kwargs.pop("hidden_states"),)
        keywords = {name: value for name, value in kwargs.items() if name in known}
        # In training, that path would make one call for the whole layer, which ignores adapters and the padding mask.
        return for_cuda(_Overlay(self, {"training": False}), *args, **keywords)

    forward._npu_compat_route = True  # type: ignore[attr-defined]
    return forward


def _may_bypass_submodules(layer: nn.Module, uncalled: set[str], x: Tensor, keywords: dict[str, Any]) -> bool:
    """An adapter or a hook on such a submodule runs only in the layer's own code, which cannot part packed samples."""
    parts = {name: part for name in _BYPASSED if (part := getattr(layer, name, None)) is not None}
    adapted = [name for name, part in parts.items() if name in uncalled and type(part) is not _BYPASSED[name]]
    hooked = [name for name, part in parts.items() if _has_a_hook_that_matters(part)]
    if not adapted and not hooked:
        return True
    name = type(layer).__name__
    if samples.find(x, keywords) is None:
        why = f"{name} runs its own slower code, because its {(adapted + hooked)[0]} has a hook or an adapter."
        routes.fallback("unfused", name, why)
        return False
    if adapted:
        raise ValueError(f"{name} cannot keep packed samples apart with an adapter on {adapted[0]}. Pad them instead.")
    why = f"with packed samples, {name} reads the weights of {hooked[0]} and does not run its hooks, as on CUDA."
    routes.fallback("changed", name, why)
    return True


def _has_a_hook_that_matters(part: nn.Module) -> bool:
    """Two kinds do not. ZeRO-3 gathers a weight when it is read, and a device map only moves the input to its card."""
    if not is_hooked(part) or any(hasattr(weight, "ds_id") for weight in part.parameters()):
        return False
    only_moves_input = getattr(getattr(part, "_hf_hook", None), "offload", True) is False
    return not only_moves_input or any(getattr(part, kind) for kind in HOOKS)
