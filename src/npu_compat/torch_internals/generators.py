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
def borrowed(device: torch.device) -> Iterator[torch.Generator]:
    """Yields the default generator for the caller to seed or set, and restores its state afterwards."""
    generator = default_generator(device)
    state = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(state)
