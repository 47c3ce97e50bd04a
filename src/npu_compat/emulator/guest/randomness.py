"""Random numbers that follow from an NPU generator's seed and offset, so saving and restoring its state works."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from .internals import Device, Generator
from .memory import CPU

_lent = threading.RLock()


def draw(device: torch.device, generator: torch.Generator | None = None) -> tuple[int, int]:
    """The seed and offset for one random operator."""
    if generator is None:
        index = torch_npu.npu.current_device() if device.index is None else device.index
        generator = torch_npu.npu.default_generators[index]
    elif generator.device.type != "npu":
        raise RuntimeError(f"Expected a 'npu' device type for generator but found '{generator.device.type}'")
    if torch_npu.npu.is_current_stream_capturing():  # A captured kernel draws its numbers at each replay.
        return 0, 0
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return generator.initial_seed() % 2**63, offset


def _host_seed(seed: int, offset: int) -> int:
    # The CPU's generator reads only the lowest 32 bits, so all of both numbers must reach those.
    return hash((seed, offset)) % 2**63


@contextlib.contextmanager
def drawing(device: torch.device, generator: torch.Generator | None) -> Iterator[None]:
    """Lends the CPU's generator to one kernel, seeded from the card's."""
    with _lent:
        seed = _host_seed(*draw(device, generator))
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(state)


def kept(count: int, keep_prob: float, seed: int, offset: int) -> Tensor:
    """True for the elements that dropout keeps."""
    generator = Generator().manual_seed(_host_seed(seed, offset))
    return torch.rand(count, generator=generator, dtype=torch.float, device=CPU) < keep_prob


def _bit_values() -> Tensor:
    return 2 ** torch.arange(8, device=CPU)


def dropout_gen_mask(_: Tensor, size: Sequence[int], p: float, seed: int, offset: int, **scheduling: Any) -> Tensor:
    """The same choice as one bit per element, lowest bit first, in whole 128-bit words."""
    count = math.prod(size)
    bits = torch.nn.functional.pad(kept(count, 1 - p, seed, offset), (0, -count % 128))
    return (bits.view(-1, 8) * _bit_values()).sum(-1).to(torch.uint8)


def apply_dropout_mask(values: Tensor, mask: Tensor, p: float) -> Tensor:
    keep = (mask[:, None] & _bit_values()).flatten()[: values.numel()].view(values.shape).bool()
    return torch.where(keep, values * (0 if p == 1 else 1 / (1 - p)), 0)


def dropout(values: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """What F.dropout calls before torch_npu 2.10."""
    mask = dropout_gen_mask(values, values.shape, p, *draw(Device("npu")))
    return apply_dropout_mask(values, mask, p), mask


OPERATORS: dict[str, Callable[..., Any]] = {
    "_npu_dropout_gen_mask.Tensor": dropout_gen_mask,
    "_npu_dropout": dropout,
    "npu_dropout_backward": apply_dropout_mask,
}
