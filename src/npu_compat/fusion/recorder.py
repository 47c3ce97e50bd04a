"""Adds the operators that traced code calls to a graph, and runs each on the examples to learn its result's form."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.fusion import allowed
from npu_compat.fusion.allowed import Refusal
from npu_compat.fusion.graph import Graph, Node
from npu_compat.fusion.proxies import UNKNOWN, ValueProxy

SINGLETONS = (type(None), bool, type(...), torch.dtype)
CONSTANTS = (int, float, str, torch.Size)
_MOST_NODES, _MOST_PARTS = 2000, 64
_EVEN_AND_ODD = {(None, None, 2): 0, (0, None, 2): 0, (1, None, 2): 1}


class Recorder:
    def __init__(self, parameters: int) -> None:
        self.graph = Graph(parameters)
        self._filled: dict[Node, dict[int, ValueProxy]] = {}

    def record_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._guard_method(name)
        return self.record(name, None, args, kwargs)

    def record_operator(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Python's syntax for an operator calls a method of Tensor, on the left or on the right."""
        is_tensor = [type(each) is ValueProxy and type(each.__example__) not in (int, tuple, list) for each in args]
        if any(is_tensor):
            self._guard_method(f"__{name}__" if is_tensor[0] else f"__r{name}__")
        return self.record(name, function, args, {})

    def _guard_method(self, name: str) -> None:
        method = getattr(Tensor, name, None)
        self.graph.guard(f"{self.graph.name_of(Tensor)}.{name} is {self.graph.name_of(method)}" if method else "True")
        if not allowed.is_torchs_own(method):
            raise Refusal(f"`Tensor.{name}` is not torch's own")

    def record(self, op: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        variable = self.graph.new_variable("v")
        node = Node(variable, allowed.SYNONYMS.get(op, op), as_nodes(args), as_nodes(kwargs), function, method=op)
        self._check(node, args, kwargs)
        example = _example_of(node, args, kwargs)
        if isinstance(example, Tensor):
            node.shape, node.dtype, node.is_on_card = tuple(example.shape), example.dtype, not example.is_cpu
            if op in allowed.CASTS and _only_changes_dtype(node):
                if node.dtype == node.args[0].dtype:
                    return args[0]
                node.become_cast()
            elif op == "squeeze":
                self.graph.require(node, f"{{}}.dim() == {example.dim()}")
        elif example is not UNKNOWN and type(example) not in (int, bool, torch.device, tuple, list):
            raise Refusal(f"it computes a {type(example).__name__} from a shape or a tensor")
        self.graph.nodes.append(node)
        proxy = ValueProxy(self, node, example)
        return self._parts_of(proxy) if type(example) in (tuple, list) else proxy

    def _check(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        options = (*node.args[1:], *node.kwargs.values())
        if allowed.writes(node.op, args, kwargs):
            raise Refusal("it changes a tensor in place")
        if len(self.graph.nodes) >= _MOST_NODES:
            raise Refusal("it is too long")
        if node.op == "getitem" and any(each.dtype in (torch.bool, torch.uint8) for each in node.operands[1:]):
            raise Refusal("it indexes by a mask")
        if node.op in allowed.CASTS and any(type(each) in (str, int) for each in options):
            raise Refusal("it names a device")
        if (node.op == "empty_like" and options) or any(each.op == "empty_like" for each in node.operands):
            raise Refusal("it uses a tensor that it has not filled")

    def _parts_of(self, proxy: ValueProxy) -> Any:
        """The items of a tuple or list, whose length becomes part of the trace."""
        node, parts = proxy.__node__, proxy.__example__
        if len(parts) > _MOST_PARTS:
            raise Refusal("it is too long")
        source = node.args[0]
        dim = node.argument(1 if node.op == "unbind" else 2, "dim")
        if node.op in ("chunk", "split", "unbind") and dim == -1 and len(node.operands) == 1:
            self.graph.fix_width(source)  # That fixes the number of parts, and lets a fusion drop the node.
        else:
            self.graph.require(node, f"len({{}}) == {len(parts)}")
        return type(parts)(proxy[index] for index in range(len(parts)))

    def fill(self, target: ValueProxy, index: Any, value: Any) -> None:
        """Follows ``out = torch.empty_like(x); out[..., 0::2] = a; out[..., 1::2] = b``, as a ``stack`` of a and b."""
        blank = target.__node__
        is_last_dim = type(index) is tuple and len(index) == 2 and index[0] is ... and type(index[1]) is slice
        member = _EVEN_AND_ODD.get((index[1].start, index[1].stop, index[1].step)) if is_last_dim else None
        if blank.op != "empty_like" or member is None or type(value) is not ValueProxy:
            raise Refusal("it changes a tensor in place")
        self._guard_method("__setitem__")
        members = self._filled.setdefault(blank, {})
        members[member] = value
        if len(members) == 2:
            del self._filled[blank]
            joined = self.record("stack", torch.stack, ((members[0], members[1]), -1), {}).flatten(-2)
            if not target.__example__.is_contiguous() or joined.__node__.shape != blank.shape:
                raise Refusal("it fills a tensor that is strided or of another shape")
            fits = Node(self.graph.new_variable("v"), "check", (joined.__node__, blank.args[0]), function=_can_replace)
            self.graph.nodes.append(fits)
            self.graph.require(fits, "{}")
            result = joined.to(blank.dtype)
            ValueProxy.__init__(target, self, result.__node__, result.__example__)


def _can_replace(joined: Tensor, like: Tensor) -> bool:
    return joined.shape == like.shape and like.is_contiguous()


def _only_changes_dtype(cast: Node) -> bool:
    """The guards keep all of a trace's tensors on one card, so naming that card again moves nothing."""
    options = (*cast.args[1:], *(value for key, value in cast.kwargs.items() if key != "non_blocking"))
    is_in_place = cast.is_on_card == cast.args[0].is_on_card
    return is_in_place and all(each is None or isinstance(each, torch.dtype | Node) for each in options)


def _mapped(value: Any, convert: Callable[[ValueProxy], Any]) -> Any:
    kind = type(value)
    if kind is ValueProxy:
        return convert(value)
    if kind in (tuple, list):
        return kind(_mapped(each, convert) for each in value)
    if kind is dict and all(type(key) is str for key in value):
        return {key: _mapped(each, convert) for key, each in value.items()}
    if kind is slice:
        return slice(*_mapped((value.start, value.stop, value.step), convert))
    if kind in SINGLETONS or kind in CONSTANTS:
        return value
    raise Refusal("it passes on an object that is not a tensor or a constant")


def as_nodes(value: Any) -> Any:
    return _mapped(value, operator.attrgetter("__node__"))


def _example_of(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    examples: list[Any] = []
    _mapped((args, kwargs), lambda each: examples.append(each.__example__))
    if any(each is UNKNOWN for each in examples):
        return UNKNOWN
    args, kwargs = _mapped((args, kwargs), operator.attrgetter("__example__"))
    return node.function(*args, **kwargs) if node.function else getattr(args[0], node.method)(*args[1:], **kwargs)
