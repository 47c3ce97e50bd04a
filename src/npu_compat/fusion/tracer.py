"""Runs a function on proxies, to learn its operators and everything else that its result depends on.

The function runs with globals and a closure of ours, so each outside value reaches it through `Tracer.lift`. A constant
passes as it is, behind a guard. Anything else becomes a proxy. The code can therefore have no side effect, and it
cannot depend on anything that the guards do not test.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from npu_compat.fusion import proxies
from npu_compat.fusion.definition import original_of, parameters_of
from npu_compat.fusion.graph import Graph, Node
from npu_compat.fusion.proxies import UNKNOWN, Holder, Refusal, Value, parts_of
from npu_compat.kernels import PLAIN_TYPES

_ABSENT: Any = object()
_SINGLETONS = (type(None), bool, type(...), torch.dtype)
_CONSTANTS = (int, float, str, torch.Size)
_BUILTINS = {
    name: value
    for name, value in vars(builtins).items()
    if name in "abs all any bool enumerate float int len list max min range reversed slice str sum tuple zip".split()  # noqa: SIM905
    or (isinstance(value, type) and issubclass(value, Exception))
}
SYNONYMS = {"concat": "cat", "concatenate": "cat", "true_divide": "div", "truediv": "div"}
_FORBIDDEN = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "YIELD_VALUE")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MOST_ITEMS, _MOST_NODES = 16, 200


class Tracer:
    """After `run`, `graph` has the guards so far even if the code was refused."""

    def __init__(self, parameters: int) -> None:
        self.graph = Graph(parameters)
        self._counter = itertools.count()
        self._read: dict[str, Any] = {}
        self._containers: list[tuple[Any, list[Any]]] = []

    def run(self, function: FunctionType, arguments: Sequence[Any]) -> None:
        """`arguments` has one value for each parameter, with a tuple for ``*args`` and a dict for ``**kwargs``."""
        positional, keyword, rest, more = parameters_of(function.__code__)
        lifted = map(self.lift, self.graph.parameters, arguments)
        named = dict(zip([*positional, *keyword, *filter(None, (rest, more))], lifted, strict=True))
        args = [*map(named.get, positional), *(named[rest] if rest else ())]
        kwargs = {name: named[name] for name in keyword} | (named[more] if more else {})
        try:
            self.graph.result = _as_nodes(self._traced(function)(*args, **kwargs))
            if any(list(map(id, _items(container))) != list(map(id, items)) for container, items in self._containers):
                raise Refusal("it changes a list or a dict")
        finally:  # The proxies point back here, and that cycle would keep the model's tensors alive.
            self._read.clear()
            self._containers.clear()

    def read(self, expression: str, real: Any) -> Any:
        """The stand-in for `real`, which the guards get by evaluating `expression`."""
        if expression not in self._read:
            variable = f"r{next(self._counter)}"
            self.graph.guards[f"{variable} = {expression}"] = None
            self._read[expression] = self.lift(variable, real)
        return self._read[expression]

    def lift(self, variable: str, real: Any) -> Any:
        graph, kind = self.graph, type(real)
        if kind in _SINGLETONS or real is _ABSENT:
            graph.guard(f"{variable} is {graph.name_of(real)}")
            return real
        if issubclass(kind, type | ModuleType | FunctionType | BuiltinFunctionType):
            graph.guard(f"{variable} is {graph.name_of(real)}")
            return Holder(self, graph.name_of(real), real)
        graph.guard(f"type({variable}) is {graph.name_of(kind)}")
        if kind in _CONSTANTS:
            graph.guard(f"{variable} == {graph.name_of(real)}")
            return real
        if issubclass(kind, Tensor):
            return self._lift_tensor(variable, real)
        if kind in (tuple, list, dict) and len(real) <= _MOST_ITEMS:
            return self._lift_container(variable, real)
        return Holder(self, variable, real)

    def _lift_tensor(self, variable: str, real: Tensor) -> Value:
        if type(real) not in PLAIN_TYPES:
            raise Refusal(f"it was given a {type(real).__name__}")
        self.graph.guard(
            f"{variable}.dtype is {self.graph.name_of(real.dtype)} and {variable}.dim() == {real.dim()} and "
            + " and ".join(f"{variable}.{flag} is {getattr(real, flag)}" for flag in ("is_cpu", "is_meta", "is_nested"))
        )
        if real.is_nested:
            raise Refusal("it was given a nested tensor")
        return Value(self, Node(variable, "input", shape=tuple(real.shape), dtype=real.dtype), real)

    def _lift_container(self, variable: str, real: Any) -> Any:
        lifted: Any
        if type(real) is dict:
            if not all(type(key) is str for key in real):
                return Holder(self, variable, real)
            self.graph.guard(f"tuple({variable}) == {tuple(real)!r}")
            lifted = {key: self.read(f"{variable}[{key!r}]", value) for key, value in real.items()}
        else:
            self.graph.guard(f"len({variable}) == {len(real)}")
            lifted = type(real)(self.read(f"{variable}[{index}]", value) for index, value in enumerate(real))
        self._containers.append((lifted, _items(lifted)))
        return lifted

    def attribute(self, holder: Holder, name: str) -> Any:
        _, variable, real = parts_of(holder)
        on_class = inspect.getattr_static(type(real), name, None)
        if isinstance(on_class, property) and type(on_class.fget) is FunctionType:
            return self._traced(on_class.fget)(holder)  # Reading it for real would run code that we have not seen.
        if inspect.isdatadescriptor(on_class) and not inspect.ismemberdescriptor(on_class):
            raise Refusal(f"it reads `{name}`")
        value = getattr(real, name, _ABSENT)
        expression = f"getattr({variable}, {name!r}, {self.graph.name_of(_ABSENT)})"
        if (lifted := self.read(expression, value)) is _ABSENT:
            raise AttributeError(name)
        return lifted

    def item(self, holder: Holder, key: Any) -> Any:
        """An entry of a table, such as transformers' table of activations."""
        _, variable, real = parts_of(holder)
        if not (isinstance(real, dict | nn.ModuleDict) and type(key) is str and key in real):
            raise Refusal("it uses an object in a way that cannot be guarded")
        self.graph.guard(f"{key!r} in {variable}")
        return self.read(f"{variable}[{key!r}]", real[key])

    def call(self, holder: Holder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        real = parts_of(holder)[2]
        if name := proxies.operator_name(real):
            if name not in proxies.PURE and name not in proxies.EFFECTS:
                raise Refusal(f"it calls `{name}`")
            return self.record(name, real, tuple(args), kwargs)
        if isinstance(real, nn.Module):
            return self._call_module(holder, args, kwargs)
        if type(real) is FunctionType:
            return self._traced(original_of(real))(*args, **kwargs)
        if type(real) is MethodType:
            return holder.__func__(holder.__self__, *args, **kwargs)
        if type(real) is functools.partial:
            return holder.func(*holder.args, *args, **holder.keywords | kwargs)
        if type(real) is BuiltinFunctionType and real.__module__ == "math":
            return real(*args, **kwargs)
        raise Refusal(f"it calls `{getattr(real, '__name__', type(real).__name__)}`")

    def _call_module(self, holder: Holder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An activation is traced through. Any other submodule is called, so hooks, adapters and sharding work."""
        _, variable, module = parts_of(holder)
        if not (module._parameters or module._modules) and type(module).__call__ is nn.Module.__call__:
            everywhere = self.graph.name_of(module_globals)
            hooks = " or ".join(f"{variable}.{name} or {everywhere}._global{name}" for name in _HOOKS)
            has_hooks = any(getattr(module, name) or getattr(module_globals, f"_global{name}") for name in _HOOKS)
            self.graph.guard(hooks if has_hooks else f"not ({hooks})")
            nodes = len(self.graph.nodes)
            try:
                if not has_hooks:
                    return holder.forward(*args, **kwargs)
            except (Refusal, Exception):
                for node in self.graph.nodes[nodes:]:
                    self.graph.conditions.pop(node, None)
                del self.graph.nodes[nodes:]
        result = self.record("module", None, (Value(self, Node(variable, "input"), UNKNOWN), *args), kwargs)
        self.graph.modules[result._node] = module
        return result

    def record(self, op: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Add one operator to the graph. A pure one also runs on the examples, which gives its shape and dtype."""
        if proxies.writes(op, args, kwargs):
            raise Refusal("it changes a tensor in place")
        if len(self.graph.nodes) >= _MOST_NODES:
            raise Refusal("it is too long")
        node = Node(f"v{next(self._counter)}", SYNONYMS.get(op, op), _as_nodes(args), _as_nodes(kwargs), function)
        node.method = "__call__" if op == "module" else op
        node.is_effect = op == "module" or op in proxies.EFFECTS
        if op == "getitem" and any(each.dtype in (torch.bool, torch.uint8) for each in node.operands[1:]):
            raise Refusal("it indexes by a mask")
        example = UNKNOWN if node.is_effect else _example_of(node, args, kwargs)
        if isinstance(example, Tensor):
            node.shape, node.dtype = tuple(example.shape), example.dtype
            if op in proxies.CASTS and only_changes_dtype(node):
                if example.dtype == node.args[0].dtype:
                    return args[0]
                node.become_cast()
        self.graph.nodes.append(node)
        value = Value(self, node, example)
        if type(example) is tuple:
            self.graph.require(node, f"len({{}}) == {len(example)}")
            return tuple(value[index] for index in range(len(example)))
        if example is UNKNOWN and type(count := _number_of_parts(node)) is int:
            return tuple(value[index] for index in range(count))
        return value

    def _traced(self, function: FunctionType) -> Callable[..., Any]:
        """A copy of the function that reaches the outside only through this tracer."""
        code, name = function.__code__, self.graph.name_of(function)
        _check_bytecode(code)
        closure = tuple(
            CellType(self.read(f"{name}.__closure__[{index}].cell_contents", cell.cell_contents))
            for index, cell in enumerate(function.__closure__ or ())
        )
        defaults = self.read(f"{name}.__defaults__", function.__defaults__) if function.__defaults__ else None
        copy = FunctionType(code, _Globals(self, function.__globals__), None, defaults, closure)
        if function.__kwdefaults__:
            copy.__kwdefaults__ = self.read(f"{name}.__kwdefaults__", function.__kwdefaults__)
        return copy


class _Globals(dict[str, Any]):
    def __init__(self, tracer: Tracer, real: dict[str, Any]) -> None:
        super().__init__(__name__=real.get("__name__"))
        self._tracer, self._real = tracer, real

    def __missing__(self, name: str) -> Any:
        if name in self._real:
            return self._tracer.read(f"{self._tracer.graph.name_of(self._real)}.get({name!r})", self._real[name])
        if name in ("getattr", "hasattr", "isinstance"):
            return proxies.is_instance if name == "isinstance" else getattr(builtins, name)
        if name in _BUILTINS:
            return _BUILTINS[name]
        raise Refusal(f"it uses `{name}`")


@functools.lru_cache(maxsize=256)
def _check_bytecode(code: CodeType) -> None:
    """Refuses what would bypass the proxies: a write to the outside, or ``is`` between two objects."""
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in _FORBIDDEN or (
            instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        ):
            raise Refusal("it has a side effect")
        if instruction.opname == "IS_OP" and before.opname != "LOAD_CONST":
            raise Refusal("it compares objects by identity")
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and not inner.co_name.startswith("<genexpr"):
            _check_bytecode(inner)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _mapped(value: Any, convert: Callable[[Value], Any]) -> Any:
    kind = type(value)
    if kind is Value:
        return convert(value)
    if kind in (tuple, list):
        return kind(_mapped(each, convert) for each in value)
    if kind is dict:
        return {key: _mapped(each, convert) for key, each in value.items()}
    if kind is slice:
        return slice(*_mapped((value.start, value.stop, value.step), convert))
    if kind in _SINGLETONS or kind in _CONSTANTS:
        return value
    raise Refusal("it passes on an object that is not a tensor or a constant")


def _as_nodes(value: Any) -> Any:
    return _mapped(value, lambda each: each._node)


def _example_of(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    examples: list[Any] = []
    _mapped((args, kwargs), lambda each: examples.append(each._example))
    if any(each is UNKNOWN for each in examples):
        return UNKNOWN
    args, kwargs = _mapped((args, kwargs), lambda each: each._example)
    return node.function(*args, **kwargs) if node.function else getattr(args[0], node.method)(*args[1:], **kwargs)


def only_changes_dtype(node: Node) -> bool:
    options = (*node.args[1:], *node.kwargs.values())
    return node.op == "type_as" or all(isinstance(each, torch.dtype) for each in options)


def _number_of_parts(node: Node) -> Any:
    if node.op == "chunk":
        return node.argument(1, "chunks")
    sizes = node.argument(1, "split_size_or_sections") if node.op == "split" else None
    return len(sizes) if isinstance(sizes, tuple | list) else None
