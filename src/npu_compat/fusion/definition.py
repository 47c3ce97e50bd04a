"""Sends each call of a function with a stub to the variant that was made for such calls."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling

from npu_compat.ascend import chips
from npu_compat.fusion.kinds import ENABLED, GATED_MLP
from npu_compat.kernels import checked
from npu_compat.kernels.checked import SUSPENSIONS
from npu_compat.torch_internals import capture, mode_stacks
from npu_compat.torch_internals.mode_stacks import count_function_modes
from npu_compat.torch_internals.modes import is_transformed

Served = tuple[Any] | None
"""A call's result in a tuple, or None if the user's code must serve the call."""
Variant = Callable[[Any, tuple[Any, ...]], Any]
"""Takes the user's function and the call's arguments. It returns `Served`, or False if its guards fail."""

# An attribute or argument that changes at every call would otherwise be traced for ever.
MOST_VARIANTS = 32


class Definition:
    """What is known about one code object. It holds no function, module or tensor, so it keeps no model alive.

    Variants are only appended, and the first that fits serves. So a call that activation checkpointing repeats takes
    the same route again, and saves the same tensors.
    """

    def __init__(self, code: CodeType, kind: str, name: str) -> None:
        self.code, self.kind, self.name = code, kind, name
        self.variants: tuple[Variant, ...] = ()
        self.inconclusive_checks = self.refused_shapes = 0
        self.integers: dict[str, int | None] = {}
        """The first value of each integer argument, or None once it has had another."""

    def serve_new(self, function: FunctionType, arguments: tuple[Any, ...]) -> Served:
        card = next(filter(None, map(_card_of, arguments)), None)
        if card is None or self.kind not in ENABLED or is_compiling():
            return None
        if not chips.has_fused_operators():
            return self._refuse("this chip has no fused operators")
        from npu_compat.fusion import gates, recognise

        if self.kind == GATED_MLP and not self.variants and (variant := gates.variant_of(function, self.name)):
            self.variants = (variant,)
            return variant(function, arguments)
        if capture.is_capturing():  # A trace runs operators on the card, and the graph would record them.
            return None
        if len(self.variants) >= MOST_VARIANTS:
            self.variants = tuple(filter(recognise.can_still_serve, self.variants))
        if len(self.variants) >= MOST_VARIANTS:
            return self._refuse("what it reads keeps changing")
        return recognise.first_call(self, function, arguments, card)

    def _refuse(self, why: str) -> Served:
        checked.record_unfused(self.name, self.kind, why)
        return None


_DEFINITIONS: dict[int, Definition] = {}  # By the id of the code, which the definition keeps alive.


def serve(label: tuple[str, str], function: FunctionType, arguments: tuple[Any, ...]) -> Served:
    """The hook that every stub calls. Compilers and function transforms see only the user's code."""
    if is_compiling():
        return None
    if is_transformed() or (SUSPENSIONS and checked.is_suspended()):
        return None
    if count_function_modes() and mode_stacks.are_functions_intercepted():
        return None
    code = function.__code__
    definition = _DEFINITIONS.get(id(code)) or _DEFINITIONS.setdefault(id(code), Definition(code, *label))
    for variant in definition.variants:
        served = variant(function, arguments)
        if served is not False:
            return served
    return definition.serve_new(function, arguments)


def forget() -> None:
    _DEFINITIONS.clear()


def _card_of(value: Any) -> torch.device | None:
    if type(value) is tuple and value:  # The function takes *args.
        value = value[0]
    if issubclass(type(value), torch.Tensor):
        with torch._C.DisableTorchFunction():  # A subclass must not see a question that its program never asked.
            return None if value.is_cpu or value.is_meta else value.device
    return None
