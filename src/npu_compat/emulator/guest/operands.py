"""Takes an operator's arguments to the host, and makes the checks that a card makes of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from . import dtypes
from .internals import Device, Generator
from .memory import CPU, host_view


@functools.cache
def _card(index: int) -> torch.device:
    return Device("npu", index)


class Operands:
    """The arguments of one call as a CPU kernel takes them, and what was met while converting them."""

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], convert: Callable[[Tensor], Tensor] = host_view
    ) -> None:
        self._convert = convert
        self._cards: list[int] = []
        self._host_tensors = False
        self._named_device: torch.device | None = None
        self._unusual_dtypes: list[torch.dtype] = []
        self.generator: torch.Generator | None = None
        self.args = [self._to_host(value) for value in args]
        self.kwargs = {key: self._to_host(value) for key, value in kwargs.items()}

    def _to_host(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu:
                self._host_tensors = self._host_tensors or value.dim() > 0
                return value
            self._cards.append(value.get_device())
            if value.dtype not in dtypes.USUAL:
                self._unusual_dtypes.append(value.dtype)
            return self._convert(value)
        kind = type(value)
        if kind is list:
            return [self._to_host(item) for item in value]
        if kind is torch.dtype and value not in dtypes.USUAL:
            self._unusual_dtypes.append(value)
        elif kind is Device:
            self._named_device = value
            return CPU
        elif kind is Generator or (kind.__base__ is not object and issubclass(kind, Generator)):
            self.generator = value
            return None
        return value

    def check_dtypes(self, name: str) -> None:
        for dtype in self._unusual_dtypes:
            dtypes.check(name, dtype)

    def device(self, name: str, may_mix: bool = False) -> torch.device:
        """The card that the call runs on."""
        if not self._cards:
            return _card(torch_npu.npu.current_device()) if self._named_device is None else self._named_device
        if not may_mix and (self._host_tensors or self._cards.count(self._cards[0]) != len(self._cards)):
            found = [f"npu:{index}" for index in sorted(set(self._cards))] + ["cpu"] * self._host_tensors
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{' and '.join(found)}! (when checking the arguments of {name})"
            )
        return _card(self._cards[0])
