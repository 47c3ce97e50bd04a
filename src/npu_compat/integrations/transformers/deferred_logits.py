"""The result of a model's output projection, before anyone has computed it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels.precision import without_autocast
from npu_compat.torch_internals.torch_private import tree_map_only

_Step = Callable[[Tensor], Tensor]


class DeferredLogits:
    """Remembers scaling and soft-capping, so that the loss can do them a chunk at a time. Any other use computes it.

    The operands have the dtype that autocast chose when the model called its projection.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        predictions: list[Tensor] | None = None,
        steps: tuple[_Step, ...] = (),
    ) -> None:
        self.hidden, self.weight, self.bias, self._steps = hidden, weight, bias, steps
        self.predictions = predictions
        """If it is a list, the loss leaves the likeliest class of each row in it."""
        self.shape, self.device = torch.Size((*hidden.shape[:-1], len(weight))), hidden.device
        self.computed: Tensor | None = None
        self._is_grad_enabled = torch.is_grad_enabled()

    def finish(self, projected: Tensor) -> Tensor:
        for step in self._steps:
            projected = step(projected)
        return projected

    def tensor(self) -> Tensor:
        if self.computed is None:
            with torch.set_grad_enabled(self._is_grad_enabled), without_autocast(self.hidden):
                self.computed = self.finish(torch.nn.functional.linear(self.hidden, self.weight, self.bias))
        return self.computed

    def _then(self, step: _Step) -> Any:
        if self.computed is not None or torch.is_grad_enabled() != self._is_grad_enabled:
            return step(self.tensor())
        return DeferredLogits(self.hidden, self.weight, self.bias, self.predictions, (*self._steps, step))

    def _combined(self, function: Callable[[Any, Any], Tensor], other: Any) -> Any:
        if type(other) in (int, float):
            return self._then(lambda logits: function(logits, other))
        return function(self.tensor(), other)

    def __mul__(self, other: Any) -> Any:
        return self._combined(operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._combined(operator.truediv, other)

    def float(self) -> Any:
        return self._then(Tensor.float)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0]._then(torch.tanh)
        args, kwargs = tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _forward_to_the_tensor(name: str) -> None:
    setattr(DeferredLogits, name, lambda self, *args: getattr(self.tensor(), name)(*args))


# Python looks these up on the class, and so never asks `__getattr__`.
_OPERATORS = "getitem setitem len iter neg abs add radd iadd sub rsub isub rtruediv pow matmul lt le gt ge eq ne"
for _name in _OPERATORS.split():
    _forward_to_the_tensor(f"__{_name}__")
