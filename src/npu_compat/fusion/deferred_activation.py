"""The helpers that `gates` puts into a gated MLP. They hold the activation back until its product with `up` is due."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from npu_compat.fusion import inference, questions
from npu_compat.fusion.kinds import GATED_MLP
from npu_compat.kernels import DTYPES, is_plain
from npu_compat.kernels import activation as kernels
from npu_compat.kernels.checked import DECLINED, Fusion, record_unfused
from npu_compat.torch_internals import modes, recomputation
from npu_compat.torch_internals.module_hooks import is_hooked
from npu_compat.torch_internals.torch_private import storage_users


class _Deferred:
    """An activation that has not run yet. The rewritten code passes it only to `before` and `Site.multiply`."""

    __slots__ = ("activation", "gate", "name", "site")
    activation: Callable[..., Tensor]
    gate: Any
    name: kernels.Activation
    site: Site


class Site:
    """One product in the source. With `has_idle_name`, a local variable holds the gate and is not used meanwhile."""

    def __init__(self, name: str, keywords: dict[str, Any], has_idle_name: bool) -> None:
        self._name, self._keywords = name, keywords
        self.own_references = 2 + has_idle_name  # The others are `_Deferred.gate` and the argument of getrefcount.
        self._name_of = questions.Question(questions.activation_name, **keywords).ask
        self._fusions: dict[tuple[str, bool], Fusion] = {}

    def activate(self, activation: Any, gate: Any) -> Any:
        # This is `is_fusable` in a third of the time: the chip is known by now, and the kernel looks at the sizes.
        is_tensor = type(gate) is Tensor or is_plain(gate)
        if is_compiling() or not (is_tensor and gate.dtype in DTYPES and gate.get_device() >= 0 and not gate.is_nested):
            return activation(gate, **self._keywords)
        name = self._name_of(activation)
        if isinstance(activation, nn.Module) and recomputation.is_or_was_watched(activation, name is None):
            name = None
        if name is None:
            record_unfused(self._name, GATED_MLP, "its activation has hooks, or is not a plain SiLU or GELU")
            return activation(gate, **self._keywords)
        deferred = _Deferred()
        deferred.activation, deferred.gate, deferred.name, deferred.site = activation, gate, name, self
        return deferred

    def multiply(self, left: Any, right: Any, whole: Any = None) -> Any:
        """`whole` is a tensor that may have the gate and `up` as its halves."""
        if type(left) is _Deferred:
            deferred, up = left, right
        elif type(right) is _Deferred:
            deferred, up = right, left
        else:
            return left * right
        gate, deferred.gate = deferred.gate, None  # The variable that holds `deferred` lives until the function ends.
        result = None
        is_tensor = type(up) is Tensor or is_plain(up)
        if is_tensor and up.dtype is gate.dtype and not up.is_nested and up.shape == gate.shape:
            is_packed = whole is not None and _are_halves(gate, up, whole)
            fusion = self._fusions.get((deferred.name, is_packed)) or self._new_fusion(deferred.name, is_packed)
            result = fusion.attempt(whole if is_packed else gate, None if is_packed else up, deferred.activation)
        else:
            record_unfused(self._name, GATED_MLP, DECLINED)
        if result is not None:
            return result
        activated = deferred.activation(gate, **self._keywords)
        return activated * up if deferred is left else up * activated

    def _new_fusion(self, name: kernels.Activation, is_packed: bool) -> Fusion:
        launch = inference.operator("npu_swiglu") if name == "silu" and not is_packed else None

        def fused(gate: Tensor, up: Any, activation: Any) -> Tensor | None:
            if launch and not torch.is_grad_enabled() and gate.dim() in (2, 3) and gate.numel():
                return launch(torch.cat((gate, up), -1))  # The result of `cat` is contiguous at these ranks.
            return kernels.activate(gate, up, activation=name)

        fusion = Fusion(self._name, GATED_MLP, fused, functools.partial(_as_written, self._keywords))
        return self._fusions.setdefault((name, is_packed), fusion)


def _as_written(keywords: dict[str, Any], gate: Tensor, up: Tensor | None, activation: Any) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, -1)
    return activation(gate, **keywords) * up


def _are_halves(gate: Tensor, up: Tensor, whole: Any) -> bool:
    """The two came from ``whole.chunk``, so this shows that it cut the last dimension in two."""
    return is_plain(whole) and gate.dim() > 0 and whole.shape == (*gate.shape[:-1], 2 * gate.shape[-1])


def before(deferred: Any, callee: Any) -> Any:
    """Returns `callee`, which is about to run. If it could overwrite the waiting gate, the gate is copied first.

    It could if the gate is the MLP's own input, a workspace, or a tensor that a hook has kept.
    """
    if type(deferred) is not _Deferred or (type(callee) is nn.Linear and not is_hooked(callee)):
        return callee
    if deferred.gate is not None:
        is_referenced = sys.getrefcount(deferred.gate) > deferred.site.own_references
        if is_referenced or storage_users(deferred.gate) > _ONE_USER:
            with modes.without_dispatch_modes():  # A recomputation must see the same operators, copy or not.
                deferred.gate = deferred.gate.clone()
    return callee


with modes.without_dispatch_modes():
    _ONE_USER = storage_users(torch.empty(1, device="cpu"))  # The count for a tensor that has its memory to itself.
