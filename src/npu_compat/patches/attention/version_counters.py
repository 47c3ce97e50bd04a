"""Makes the operators that write to lists of tensors count a version for each.

torch counts for an operator that returns what it wrote to. For foreach operators and fused optimizers it leaves that
to the kernel, and the NPU's kernels count nothing. Autograd would then use a changed tensor without an error, and
attention would reuse a mask that it had read before the change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, registry


def apply(edits: Edits) -> None:
    for name in vars(torch):
        if name.startswith(("_foreach_", "_fused_")) and name.endswith("_"):
            for operator in dispatcher.overloads("aten", name):
                _count_versions(edits, operator)


def _count_versions(edits: Edits, operator: Any) -> None:
    # An optimizer's schema also marks the gradients, which it changes only to undo loss scaling.
    written = [
        place
        for place, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write and argument.name != "grads"
    ]
    if not dispatcher.has_kernel(operator, "ADInplaceOrView"):
        registry.wrap_key(edits, operator, "ADInplaceOrView", functools.partial(_counting, written))


def _counting(written: list[int], proceed: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    proceed(*args, **kwargs)
    for place in written:
        torch.autograd.graph.increment_version(args[place])
