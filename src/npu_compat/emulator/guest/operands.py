"""Takes an operator's arguments to the host, and makes the checks that a card makes of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from . import refusals
from .internals import Device, Generator, Operator, schema
from .memory import CPU, host_view

_TAKE_HOST_TENSORS = (
    "copy_", "index", "_index_put_impl_", "_foreach_", "_fused_", "_ctc_loss", "_pack_padded", "lstm",
)  # fmt: skip


@functools.cache
def _card(index: int) -> torch.device:
    return Device("npu", index)


class Operands:
    """The arguments of one call as a CPU kernel takes them, and what was met while converting them."""

    def __init__(
        self, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], convert: Callable[..., Any] = host_view
    ) -> None:
        self.operator, self.name = op, schema(op).name.partition("::")[2]
        self.given = args, kwargs  # With the card's tensors, which `args` and `kwargs` do not keep alive.
        self.convert = convert
        self._cards: list[int] = []
        self._host_tensors = False
        self._named_device: torch.device | None = None
        self._rules = refusals.rules.of(op.name())
        self._is_suspect = False
        self.generator: torch.Generator | None = None
        self.args = [self._to_host(value) for value in args]
        self.kwargs = {key: self._to_host(value) for key, value in kwargs.items()}

    def _to_host(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu:
                self._host_tensors = self._host_tensors or value.dim() > 0
                return value
            self._cards.append(value.get_device())
            if value.dtype in self._rules.refused or value.dim() > self._rules.most_dimensions:
                self._is_suspect = True
            return self.convert(value)
        kind = type(value)
        if kind is list:
            return [self._to_host(item) for item in value]
        if kind is torch.dtype and value in self._rules.refused:
            self._is_suspect = True
        elif kind is Device:
            self._named_device = value
            return CPU
        elif kind is Generator or (kind.__base__ is not object and issubclass(kind, Generator)):
            self.generator = value
            return None
        return value

    def check(self) -> None:
        """Raise if a card would refuse the call."""
        mixed = self._host_tensors or len(set(self._cards)) > 1
        if self._cards and mixed and not self.name.startswith(_TAKE_HOST_TENSORS):
            found = [f"npu:{index}" for index in sorted(set(self._cards))] + ["cpu"] * self._host_tensors
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{' and '.join(found)}! (when checking the arguments of {self.name})"
            )
        if self._is_suspect:
            refusals.check(self.name, self._rules, *self.given)

    @property
    def device(self) -> torch.device:
        """The card that the call runs on."""
        return _card(self._cards[0]) if self._cards else self._named_device or _card(torch_npu.npu.current_device())
