"""Draws from a device's default generator without moving it."""

import contextlib
from collections.abc import Iterator

import torch


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.get_device_module(device).default_generators[device.index]
    return generator


@contextlib.contextmanager
def drawing_from(device: torch.device, start: int | torch.Tensor | None) -> Iterator[None]:
    """The block draws from a seed or a saved state, and the default generator then goes on as before.

    With None, the block draws from the default generator as usual.
    """
    if start is None:
        yield
        return
    generator = default_generator(device)
    state = generator.get_state()
    try:
        if isinstance(start, int):
            generator.manual_seed(start)
        else:
            generator.set_state(start.cpu().view(torch.uint8))
        yield
    finally:
        generator.set_state(state)
