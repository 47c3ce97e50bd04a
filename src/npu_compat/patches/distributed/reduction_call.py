"""Reads the arguments of a reducing method of ProcessGroup, each of which has up to three overloads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npu_compat.torch_internals import torch_private


def _tensors_of(argument: Any) -> list[torch.Tensor]:
    return [argument] if isinstance(argument, torch.Tensor) else torch_private.tree_leaves(argument)


class ReductionCall:
    """The tensors come first, outputs before inputs. Then come an options object, or a root and a ReduceOp."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._operation_key: int | str | None = None
        self._operation: Any = dist.ReduceOp.SUM
        self.root: int | None = None  # Only `reduce` has one.
        tensor_keys = []
        for key, value in self._arguments.items():
            if isinstance(value, torch.Tensor | list | tuple):
                tensor_keys.append(key)
            elif hasattr(value, "reduceOp") or isinstance(value, dist.ReduceOp):
                self._operation_key, self._operation = key, getattr(value, "reduceOp", value)
                self.root = getattr(value, "rootRank", self.root)
            elif isinstance(value, int):
                self.root = value
        tensor_keys.sort(key=lambda key: "input" in str(key))
        self.scatters = len(tensor_keys) == 2
        self._input_key = tensor_keys[-1] if tensor_keys else None
        self.outputs = _tensors_of(self._arguments[tensor_keys[0]]) if tensor_keys else []
        self.inputs = _tensors_of(self._arguments[self._input_key]) if self.scatters else self.outputs

    @property
    def operation(self) -> str:
        """The ReduceOp's name in lower case, such as "sum"."""
        return str(getattr(self._operation, "op", self._operation).name.lower())

    @property
    def factor(self) -> float | torch.Tensor:
        """What PREMUL_SUM multiplies by. Before torch 2.11, only pickling reveals it."""
        return self._operation.__getstate__()[1]  # type: ignore[no-any-return]

    def as_a_sum(self, method: Callable[..., Any], prepare: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Call `method` with these arguments, but with ReduceOp.SUM, and with `prepare(tensor)` for each input."""
        arguments = dict(self._arguments)
        arguments[self._input_key] = torch_private.tree_map_only(torch.Tensor, prepare, arguments[self._input_key])
        arguments[self._operation_key] = _with_sum(arguments[self._operation_key])
        positional = [value for key, value in arguments.items() if isinstance(key, int)]
        return method(*positional, **{key: value for key, value in arguments.items() if isinstance(key, str)})


def _with_sum(given: Any) -> Any:
    if not hasattr(given, "reduceOp"):
        return dist.ReduceOp.SUM
    options = type(given)()
    for field in ("timeout", "asyncOp", "rootRank", "rootTensor"):
        if hasattr(given, field):
            setattr(options, field, getattr(given, field))
    return options
