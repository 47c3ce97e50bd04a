"""The operators that a traced function called, in order, and the guards on everything else that it read."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

RESHAPES = ("view", "reshape", "view_as", "reshape_as")
_LASTING_CLASSES = (torch.Tensor, torch.nn.Parameter, int, float, str, tuple, FunctionType, MethodType, ModuleType)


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
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    is_on_card: bool = False
    """These three describe a tensor in the trace. The guards fix its rank, dtype and device, not its sizes."""

    @property
    def operands(self) -> list[Node]:
        return list(nodes_in((self.args, self.kwargs)))

    @property
    def uncast(self) -> Node:
        """The node before any change of dtype, which has the same shape."""
        return self.args[0].uncast if self.op == "cast" else self

    def become_cast(self) -> None:
        """Every spelling of a change of dtype takes this one form."""
        self.op, self.method, self.args, self.kwargs = "cast", "to", (self.args[0], self.dtype), {}

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def requested_sizes(self) -> tuple[Any, ...]:
        """The sizes that ``view`` or ``reshape`` was given, however they were passed."""
        sizes = (*self.args[1:], *self.kwargs.values())
        return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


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
        self._names: dict[int, str] = {}
        self._variables = 0

    def new_variable(self, prefix: str) -> str:
        self._variables += 1
        return f"{prefix}{self._variables}"

    def name_of(self, value: object) -> str:
        """An expression for the object. A class is held weakly, since its methods' closures may hold a model."""
        if value is None or type(value) in (bool, int):
            return f"({value})"
        if id(value) not in self._names:
            name = self.new_variable("c")
            is_weak = isinstance(value, type) and not any(value is each for each in _LASTING_CLASSES)
            self.objects[name] = weakref.ref(value) if is_weak else value
            self._names[id(value)] = f"{name}()" if is_weak else name
        return self._names[id(value)]

    def guard(self, condition: str) -> None:
        self.guards[f"if not ({condition}): return False"] = None

    def require(self, node: Node, condition: str) -> None:
        """`condition` has {} where the node's value goes."""
        if node.op == "input":
            self.guard(condition.format(node.variable))
        else:
            self.conditions.setdefault(node, {})[condition.format(node.variable)] = None

    def fix_width(self, node: Node) -> None:
        """The graph now depends on the node's last size."""
        node = node.uncast  # Asking the source does not keep alive a cast that a fusion replaces.
        if node.shape and not (node.op in ("view", "reshape") and node.requested_sizes()[-1:] == node.shape[-1:]):
            self.require(node, f"{{}}.shape[-1] == {node.shape[-1]}")

    def insert(self, before: Node, op: str, function: Callable[..., Any], *args: Any) -> Node:
        node = Node(self.new_variable("v"), op, args, function=function)
        self.nodes.insert(self.nodes.index(before), node)
        return node

    def needed(self, results: Iterable[Node], given: Collection[Node] = ()) -> list[Node]:
        """The nodes that must be computed for `results`, in the order of the trace."""
        live = set(results)
        for node in reversed(self.nodes):
            if node in live and node not in given:
                live.update(node.operands)
        return [node for node in self.nodes if node in live and node not in given]
