"""Sends each call of a function with a stub to the variant that was made for such calls."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling

from npu_compat.ascend import chips
from npu_compat.fusion.definition import MOST_VARIANTS, Definition, Served
from npu_compat.fusion.kinds import ENABLED, GATED_MLP
from npu_compat.kernels import checked
from npu_compat.kernels.checked import SUSPENSIONS
from npu_compat.torch_internals import capture, modes, recomputation
from npu_compat.torch_internals.modes import count_function_modes, is_transformed

_DEFINITIONS: dict[int, Definition] = {}  # By the id of the code, which the definition keeps alive.


def serve(label: tuple[str, str], function: FunctionType, arguments: tuple[Any, ...]) -> Served:
    """The hook that every stub calls. Compilers and function transforms see only the user's code."""
    if is_compiling():
        return None
    if is_transformed() or (SUSPENSIONS and checked.is_suspended()):
        return None
    code = function.__code__
    definition = _DEFINITIONS.get(id(code)) or _DEFINITIONS.setdefault(id(code), Definition(code, *label))
    if (count_function_modes() or definition.was_intercepted) and _is_intercepted(definition, arguments):
        return None
    for variant in definition.variants:
        served = variant(function, arguments)
        if served is not False:
            return served
    return _serve_new(definition, function, arguments)


def _is_intercepted(definition: Definition, arguments: tuple[Any, ...]) -> bool:
    is_intercepted = modes.are_functions_intercepted()
    definition.was_intercepted |= is_intercepted
    subject = arguments[0] if arguments and issubclass(type(arguments[0]), torch.nn.Module) else definition
    return recomputation.is_or_was_watched(subject, is_intercepted)


def _serve_new(definition: Definition, function: FunctionType, arguments: tuple[Any, ...]) -> Served:
    card = next(filter(None, map(_card_of, arguments)), None)
    if card is None or definition.kind not in ENABLED or is_compiling():
        return None
    if not chips.has_fused_operators():
        checked.record_unfused(definition.name, definition.kind, "this chip has no fused operators")
        return None
    from npu_compat.fusion import gates, recognise

    if (
        definition.kind == GATED_MLP
        and not definition.variants
        and (variant := gates.variant_of(function, definition.name))
    ):
        definition.variants = (variant,)
        return variant(function, arguments)
    if capture.is_capturing():  # A trace runs operators on the card, and the graph would record them.
        return None
    if len(definition.variants) >= MOST_VARIANTS:
        definition.variants = tuple(filter(recognise.can_still_serve, definition.variants))
    if len(definition.variants) >= MOST_VARIANTS:
        checked.record_unfused(definition.name, definition.kind, "what it reads keeps changing")
        return None
    return recognise.first_call(definition, function, arguments, card)


def forget() -> None:
    _DEFINITIONS.clear()


def _card_of(value: Any) -> torch.device | None:
    if type(value) is tuple and value:  # The function takes *args.
        value = value[0]
    if issubclass(type(value), torch.Tensor):
        with torch._C.DisableTorchFunction():  # A subclass must not see a question that its program never asked.
            return None if value.is_cpu or value.is_meta else value.device
    return None
