"""The variants that have been made for one function, each for the calls that pass its guards."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

Served = tuple[Any] | None
"""A call's result in a tuple, or None if the user's code must serve the call."""
Variant = Callable[[Any, tuple[Any, ...]], Any]
"""Takes the user's function and the call's arguments. It returns `Served`, or False if its guards fail."""

# An attribute or argument that changes at every call would otherwise be traced for ever.
MOST_VARIANTS = 32


class Definition:
    """What is known about one code object. It holds no function, module or tensor, so it keeps no model alive.

    Variants are only appended, and the first that fits serves. So a call that activation checkpointing repeats takes
    the same route again, and saves the same tensors.
    """

    def __init__(self, code: CodeType, kind: str, name: str) -> None:
        self.code, self.kind, self.name = code, kind, name
        self.variants: tuple[Variant, ...] = ()
        self.inconclusive_checks = self.refused_shapes = 0
        self.was_intercepted = False
        self.integers: dict[str, int | None] = {}
        """The first value of each integer argument, or None once it has had another."""
