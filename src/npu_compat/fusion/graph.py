"""The operators that a traced function called, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False)
class Node:
    """One value. Arguments are nodes, constants, or tuples, lists and slices of them."""

    variable: str
    op: str
    """The operator's name, whichever way it was spelt. It is "input" for an argument or an attribute."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    function: Callable[..., Any] | None = None
    """What to call. None calls the method `method` of the first argument."""
    method: str = ""
    is_effect: bool = False
    """A call of a submodule, a projection or dropout. It runs as it was written, and never during the trace."""
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    """The shape and dtype during the trace. They are unknown for whatever depends on an effect."""

    @property
    def operands(self) -> list[Node]:
        return list(nodes_in((self.args, self.kwargs)))

    def become_cast(self) -> None:
        """Every spelling of a change of dtype takes this one form."""
        self.op, self.method, self.args, self.kwargs = "cast", "to", (self.args[0], self.dtype), {}

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, slice):
        yield from nodes_in((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from nodes_in(each)


class Graph:
    def __init__(self, parameters: int) -> None:
        self.parameters = [f"a{index}" for index in range(parameters)]
        self.nodes: list[Node] = []
        self.result: Any = None
        self.guards: dict[str, None] = {}
        """Lines of Python, in order. They read what the function read, and leave if any of it has changed."""
        self.conditions: dict[Node, dict[str, None]] = {}
        """Expressions that must hold once the node has been computed."""
        self.objects: dict[str, Any] = {}
        """The objects that those lines name."""
        self.modules: dict[Node, torch.nn.Module] = {}
        """The submodule that each such effect called during the trace."""
        self._names: dict[int, str] = {}

    def name_of(self, value: object) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = name = f"c{len(self.objects)}"
            self.objects[name] = value
        return self._names[id(value)]

    def guard(self, condition: str) -> None:
        self.guards[f"if not ({condition}): return MISS"] = None

    def require(self, node: Node, condition: str) -> None:
        """`condition` has {} where the node's value goes."""
        if node.op == "input":
            self.guard(condition.format(node.variable))
        else:
            self.conditions.setdefault(node, {})[condition.format(node.variable)] = None

    def fix_width(self, node: Node) -> None:
        """The graph now depends on the node's rank and last size."""
        while node.op == "cast":  # Asking the source does not keep alive a cast that a fusion replaces.
            node = node.args[0]
        assert node.shape is not None
        if node.op != "input":
            self.require(node, f"{{}}.dim() == {len(node.shape)}")
        if node.shape:
            self.require(node, f"{{}}.shape[-1] == {node.shape[-1]}")
