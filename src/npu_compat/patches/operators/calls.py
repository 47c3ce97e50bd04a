"""Runs an operator on converted arguments, and hands back what it gave or wrote."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.ascend import rules
from npu_compat.torch_internals import dispatcher, torch_private
from npu_compat.torch_internals.observers import OperatorCall

Outcome = tuple[list[Tensor], Any]
"""The new values of the arguments that the operator writes to, and its result unless that is one of them."""


def tensors_of(values: Any) -> list[Tensor]:
    return [value for value in rules.leaves(list(values)) if isinstance(value, Tensor)]


def _written(call: OperatorCall) -> list[Tensor]:
    # The schema of native_batch_norm does not say that it updates its running statistics.
    is_silent = call.operator.overloadpacket is torch.ops.aten.native_batch_norm
    silent = [call.arguments["running_mean"], call.arguments["running_var"]] if is_silent else []
    return tensors_of([*call.written(), *silent])


def rerun(call: OperatorCall, convert: Callable[[Tensor], Tensor], **replaced: Any) -> Outcome:
    """Call the operator with each tensor converted, and with the `replaced` arguments."""
    arguments = torch_private.tree_map_only(Tensor, convert, call.arguments)
    for name in dispatcher.out_names(call.operator):
        out = arguments[name]
        if isinstance(out, Tensor):  # It may be a view, which cannot be resized.
            arguments[name] = out.new_empty(out.shape)
    converted = OperatorCall(call.operator, {**arguments, **replaced})
    result = converted.run()
    return _written(converted), None if dispatcher.returns_an_argument(call.operator) else result


def finish(call: OperatorCall, outcome: Outcome, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """Convert the outcome back, write it to the call's own arguments and return what the operator would."""
    values, result = torch_private.tree_map_only(Tensor, convert, outcome)
    for target, value in zip(_written(call), values, strict=True):
        if target is not value:
            (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    if not dispatcher.returns_an_argument(call.operator):
        return result
    returned = [call.arguments[name] for name in dispatcher.out_names(call.operator)] or call.written()[:1]
    return returned[0] if len(returned) == 1 else tuple(returned)


def finish_with(call: OperatorCall, value: Tensor) -> Tensor:
    """`value` as the one result of the call, whichever form of the operator that is."""
    return finish(call, ([value], None) if call.written() else ([], value))  # type: ignore[no-any-return]
