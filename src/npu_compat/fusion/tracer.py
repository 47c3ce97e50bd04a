"""Runs a function on proxies, to learn its operators and everything else that its result depends on.

The function runs with globals and a closure of ours, so each outside value reaches it through `Tracer.lift`. A constant
passes as it is, behind a guard, and anything else becomes a proxy. A submodule is traced like a helper function, unless
it has hooks. So a function that can be traced has no side effect, and nothing that it reads can change while it runs.
That is why a variant may test all of its guards first, and why a check may call the function a second time.
"""

from __future__ import annotations

import collections
import functools
import inspect
import keyword
import math
from collections.abc import Sequence
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from npu_compat.fusion import allowed, proxies, stubs
from npu_compat.fusion.allowed import Refusal
from npu_compat.fusion.graph import Node, nodes_in
from npu_compat.fusion.proxies import ObjectProxy, ValueProxy, parts_of
from npu_compat.fusion.recorder import CONSTANTS, SINGLETONS, Recorder, as_nodes
from npu_compat.kernels import is_plain
from npu_compat.torch_internals.module_hooks import GLOBAL_HOOKS, HOOKS

_ABSENT: Any = object()
_MOST_ITEMS = 16
_PLAIN_DESCRIPTORS = (FunctionType, staticmethod, classmethod, MemberDescriptorType)


class Tracer(Recorder):
    """After a refusal, `graph` still has the guards on all that was read until then.

    `integers` is the history of the integer arguments. One that has had two values is traced as a size is.
    """

    def __init__(self, parameters: int, integers: dict[str, int | None] | None = None) -> None:
        super().__init__(parameters)
        self.inputs: dict[Node, Any] = {}
        """The tensors and open integers that the function read."""
        self._integers = {} if integers is None else integers
        self._read: dict[str, Any] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self._card: int | None = None

    def run(self, function: FunctionType, arguments: Sequence[Any]) -> None:
        """`arguments` has one value for each parameter, with a tuple for ``*args`` and a dict for ``**kwargs``."""
        lifted = [self.lift(*each) for each in zip(self.graph.parameters, arguments, strict=True)]

        def traced(*args: Any, **kwargs: Any) -> Any:
            return self._call_function("function", function, args, kwargs)

        self.finish(stubs.Parameters.of(function.__code__).call(traced, lifted))

    def finish(self, result: Any) -> None:
        self.graph.result = as_nodes(result)
        if any(node.op == "empty_like" for node in nodes_in(self.graph.result)):
            raise Refusal("it uses a tensor that it has not filled")
        for container, items in self._containers:
            if list(map(id, _items(container))) != list(map(id, items)):
                raise Refusal("it changes a list or a dict")
            if type(container) is not tuple and _holds(result, container):
                raise Refusal("it returns a list or a dict that it was given")

    def release(self) -> None:
        """The proxies point back here, and that cycle would keep the model's tensors alive."""
        for held in (self.inputs, self._read, self._containers, self._filled):
            held.clear()

    def read(self, expression: str, real: Any) -> Any:
        """The stand-in for `real`, which the guards get by evaluating `expression`."""
        if expression not in self._read:
            variable = self.graph.new_variable("r")
            self.graph.guards[f"{variable} = {expression}"] = None
            self._read[expression] = self.lift(variable, real)
        return self._read[expression]

    def lift(self, variable: str, real: Any) -> Any:
        graph, kind = self.graph, type(real)
        if kind in SINGLETONS or real is _ABSENT:
            graph.guard(f"{variable} is {graph.name_of(real)}")
            return real
        if issubclass(kind, type) or _is_known_function(real):
            graph.guard(f"{variable} is {graph.name_of(real)}")
            return ObjectProxy(self, variable, real)
        graph.guard(f"type({variable}) is {graph.name_of(kind)}")
        if kind is int and variable in graph.parameters and self._integers.setdefault(variable, real) != real:
            self._integers[variable] = None
            return self._input(Node(variable, "input"), real)
        if kind in CONSTANTS:
            graph.guard(f"{variable} == {graph.name_of(real)}")
            return real
        if issubclass(kind, Tensor):
            return self.lift_tensor(variable, real)
        if kind in (tuple, list, dict) and len(real) <= _MOST_ITEMS:
            return self._lift_container(variable, real)
        return ObjectProxy(self, variable, real)

    def lift_tensor(self, variable: str, real: Tensor) -> ValueProxy:
        graph = self.graph
        if not is_plain(real):
            raise Refusal(f"it was given a {type(real).__name__}")
        card = real.get_device()
        graph.guard(f"{variable}.dtype is {graph.name_of(real.dtype)} and {variable}.dim() == {real.dim()}")
        graph.guard(f"{variable}.is_nested is {real.is_nested}")
        if torch.is_grad_enabled():
            graph.guard(f"{variable}.requires_grad is {real.requires_grad}")
        if card < 0:
            graph.guard(f"{variable}.is_cpu is {real.is_cpu} and {variable}.get_device() < 0")
        elif self._card is None:  # One variant serves every card.
            self._card = card
            graph.guards[f"card = {variable}.get_device()"] = None
            graph.guard("card >= 0")
        else:
            graph.guard(f"{variable}.get_device() {'==' if card == self._card else '!='} card")
        if real.is_nested or real.layout is not torch.strided or not (real.is_cpu or card == self._card):
            raise Refusal("it was given a nested or sparse tensor, or one on another device")
        node = Node(variable, "input", shape=tuple(real.shape), dtype=real.dtype, is_on_card=card >= 0)
        return self._input(node, real)

    def first_on_card(self) -> ValueProxy:
        return next(ValueProxy(self, node, real) for node, real in self.inputs.items() if node.is_on_card)

    def _input(self, node: Node, real: Any) -> ValueProxy:
        self.inputs[node] = real
        return ValueProxy(self, node, real.detach() if isinstance(real, Tensor) else real)

    def _lift_container(self, variable: str, real: Any) -> Any:
        lifted: Any
        if type(real) is dict:
            if not all(type(key) is str for key in real):
                return ObjectProxy(self, variable, real)
            self.graph.guard(f"tuple({variable}) == {tuple(real)!r}")
            lifted = {key: self.read(f"{variable}[{key!r}]", value) for key, value in real.items()}
        else:
            self.graph.guard(f"len({variable}) == {len(real)}")
            lifted = type(real)(self.read(f"{variable}[{index}]", value) for index, value in enumerate(real))
        self._containers.append((lifted, _items(lifted)))
        return lifted

    def attribute(self, proxy: ObjectProxy, name: str) -> Any:
        """Reads an attribute for real only where that runs no code of the user's."""
        _, variable, real = parts_of(proxy)
        kind = type(real)
        found = inspect.getattr_static(real if issubclass(kind, type) else kind, name, _ABSENT)
        if not _is_pure_lookup(kind, "__getattribute__"):
            raise Refusal(f"it reads `{name}` through code of its own")
        if type(found) is property and not issubclass(kind, type):
            getter = self.read(f"getattr(type({variable}), {name!r}, None)", found)
            return self.read(f"{parts_of(getter)[1]}.fget", found.fget)(proxy)
        is_computed = hasattr(type(found), "__get__") and type(found) not in _PLAIN_DESCRIPTORS
        is_missing = inspect.getattr_static(real, name, _ABSENT) is _ABSENT
        has_own_lookup = not _is_pure_lookup(kind, "__getattr__") or (
            kind is ModuleType and "__getattr__" in vars(real)
        )
        if is_computed or (is_missing and has_own_lookup):
            raise Refusal(f"it reads `{name}` through code of its own")
        value = getattr(real, name, _ABSENT)
        if value is _ABSENT or not name.isidentifier() or keyword.iskeyword(name):
            lifted = self.read(f"getattr({variable}, {name!r}, {self.graph.name_of(_ABSENT)})", value)
        else:  # This is faster. If the attribute has gone, the guards fail.
            lifted = self.read(f"{variable}.{name}", value)
        if lifted is _ABSENT:
            raise AttributeError(name)
        return lifted

    def item(self, proxy: ObjectProxy, key: Any) -> Any:
        """An entry of a table, such as transformers' table of activations."""
        _, variable, real = parts_of(proxy)
        is_table = isinstance(real, dict | nn.ModuleDict) and _is_pure_lookup(type(real), "__getitem__")
        if not (is_table and type(key) is str and key in real):
            raise Refusal("it uses an object in a way that cannot be guarded")
        self.graph.guard(f"{key!r} in {variable}")
        return self.read(f"{variable}[{key!r}]", real[key])

    def call(self, proxy: ObjectProxy, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _, variable, real = parts_of(proxy)
        name = allowed.operator_name(real)
        if name in allowed.OPERATORS:
            return self.record(str(name), real, tuple(args), kwargs)
        if name == "dropout" and type(real) is FunctionType:
            return _inactive_dropout(*args, **kwargs)
        if any(real is each for each in allowed.ALWAYS_FALSE):
            return False
        if _is_of_math(real):
            return real(*args, **kwargs)
        if type(real) is FunctionType and not name:
            return self._call_function(variable, real, args, kwargs)
        if type(real) is MethodType:
            function = self.read(f"{variable}.__func__", real.__func__)
            return function(self.read(f"{variable}.__self__", real.__self__), *args, **kwargs)
        if type(real) is functools.partial:
            return proxy.func(*proxy.args, *args, **proxy.keywords | kwargs)
        if issubclass(type(real), nn.Module):
            return self.call_module(proxy, args, kwargs)
        raise Refusal(f"it calls `{name or (real if issubclass(type(real), type) else type(real)).__name__}`")

    def call_module(self, proxy: ObjectProxy, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calling a module runs only its forward if it has no hooks, and its class has torch's ``__call__``."""
        _, variable, module = parts_of(proxy)
        for name in ("__call__", "_call_impl"):
            method = getattr(type(module), name)
            if not allowed.is_torchs_own(method) or name in vars(module):
                raise Refusal(f"it calls a {type(module).__name__}, whose `{name}` is not torch's own")
            self.graph.guard(f"type({variable}).{name} is {self.graph.name_of(method)}")
        own = (*HOOKS, "_compiled_call_impl")
        tests = [*(f"{variable}.{name}" for name in own), *map(self.graph.name_of, GLOBAL_HOOKS)]
        if any(GLOBAL_HOOKS) or any(getattr(module, name) for name in own):
            self.graph.guard(" or ".join(tests))
            raise Refusal(f"it calls a {type(module).__name__} that has hooks")
        self.graph.guard(f"not ({' or '.join(tests)})")
        forward = inspect.getattr_static(module, "forward")
        if type(forward) is not FunctionType or "forward" in vars(module):
            return proxy.forward(*args, **kwargs)
        self.graph.guard(f"'forward' not in {variable}.__dict__")  # This is faster than guarding a bound method.
        return self.read(f"type({variable}).forward", forward)(proxy, *args, **kwargs)

    def _call_function(self, variable: str, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a copy of the function that reaches the outside only through this tracer.

        The guards hold its code, and not the function, whose closure may hold a model.
        """
        if variable != "function":
            self.graph.guard(f"{variable}.__code__ is {self.graph.name_of(function.__code__)}")
        code = stubs.original_code(function)
        allowed.check_bytecode(code)
        closure = tuple(
            CellType(self.read(f"{variable}.__closure__[{index}].cell_contents", cell.cell_contents))
            for index, cell in enumerate(function.__closure__ or ())
        )
        copy = FunctionType(code, _Globals(self, variable, function.__globals__), None, None, closure)
        if len(args) < code.co_argcount:
            copy.__defaults__ = self.read(f"{variable}.__defaults__", function.__defaults__)
        if code.co_kwonlyargcount:
            copy.__kwdefaults__ = self.read(f"{variable}.__kwdefaults__", function.__kwdefaults__)
        return copy(*args, **kwargs)


class _Globals(dict[str, Any]):
    def __init__(self, tracer: Tracer, function: str, real: dict[str, Any]) -> None:
        super().__init__(__name__=real.get("__name__"), __builtins__={"__import__": _refuse_import})
        self._tracer, self._function, self._real = tracer, function, real

    def __missing__(self, name: str) -> Any:
        expression = f"{self._function}.__globals__.get({name!r}, {self._tracer.graph.name_of(_ABSENT)})"
        lifted = self._tracer.read(expression, self._real.get(name, _ABSENT))
        if lifted is not _ABSENT:
            return lifted
        if name not in proxies.BUILTINS:
            raise Refusal(f"it uses `{name}`")
        return proxies.BUILTINS[name]


def _refuse_import(name: str, *_: Any) -> NoReturn:
    raise Refusal(f"it imports `{name}`")


def _inactive_dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    if type(p) not in (int, float) or not 0 <= p <= 1 or (p and training):
        raise Refusal("it draws random numbers")
    return input


def _is_of_math(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and value.__self__ is math


def _is_known_function(value: Any) -> bool:
    return bool(allowed.operator_name(value)) or _is_of_math(value) or any(value is f for f in allowed.ALWAYS_FALSE)


def _is_pure_lookup(kind: type, method: str) -> bool:
    """Whether the class lacks the special method, or has it from Python itself or from a class that we know."""
    owner = next((base for base in kind.__mro__ if method in vars(base)), object)
    is_pythons = owner in (object, type, dict, collections.OrderedDict, ModuleType, functools.partial)
    is_pythons = is_pythons or owner.__module__ == "types"
    return is_pythons or f"{owner.__module__}.{owner.__qualname__}" in allowed.PURE_LOOKUPS


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _holds(value: Any, container: Any) -> bool:
    return value is container or (
        type(value) in (tuple, list, dict) and any(_holds(v, container) for v in _items(value))
    )
