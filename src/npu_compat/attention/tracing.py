"""Attention under torch.compile.

The engine plans on the host, from values that it reads from the card, and dynamo can trace neither. By default the
graph therefore breaks around attention, which costs little. Where one graph is needed, attention becomes one operator
that the compiler does not look into.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from npu_compat.core import routes, signatures
from npu_compat.torch_internals import capture, compiler

_Function = TypeVar("_Function", bound=Callable[..., Any])

_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {}


def never_traced(function: _Function) -> _Function:
    """As ``torch.compiler.disable``, which imports the whole compiler as soon as it decorates anything."""
    disabled = compiler.disabled(function)

    @signatures.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return cast(_Function, run)


@compiler.constant
def _needs_one_graph(has_gradients: bool) -> bool:
    torch.compiler.allow_in_graph(_call)
    # The backward of the one operator runs its forward again, so training takes a graph break where it may.
    return compiler.forbids_graph_breaks() or (compiler.backend_name() == "npugraphs" and not has_gradients)


def is_tracing_one_graph() -> bool:
    return torch.compiler.is_compiling() and _needs_one_graph(torch.is_grad_enabled())


def traced_only_in_one_graph(function: _Function) -> _Function:
    """Breaks the graph around a function, unless one graph is needed. The function then takes a traceable route."""
    disabled = compiler.disabled(function)

    @signatures.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        breaks = torch.compiler.is_compiling() and not is_tracing_one_graph()
        return (disabled if breaks else function)(*args, **kwargs)

    return cast(_Function, run)


def is_in_graph() -> bool:
    """Whether lengths and masks must stay on the card, since the code is being captured or traced as one graph."""
    return is_tracing_one_graph() or capture.is_capturing()


def one_operator(describe: Callable[..., tuple[Any, bool]]) -> Callable[[_Function], _Function]:
    """Makes a function one operator where one graph is needed, and breaks the graph around it elsewhere.

    The function takes tensors and constants, in tuples, lists or dicts, changes none of them, and returns a tensor or
    a tuple of tensors. Only the first result has a gradient. `describe` takes the same arguments, reads no values, and
    returns empty tensors like the results, and whether the call draws random numbers.
    """

    def decorate(function: _Function) -> _Function:
        name = f"{function.__module__}.{function.__qualname__}"
        _FUNCTIONS[name] = function, describe
        disabled = compiler.disabled(function)

        @signatures.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                return function(*args, **kwargs)
            if _needs_one_graph(torch.is_grad_enabled()):
                return _call(name, args, kwargs)
            return disabled(*args, **kwargs)

        return cast(_Function, run)

    return decorate


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo writes this call into its graph without tracing it."""
    from npu_compat.attention import opaque

    results = opaque.call(*_FUNCTIONS[name], args, kwargs)
    out = results[0] if isinstance(results, tuple) else results
    if out.requires_grad and compiler.are_fake([out]):
        why = "in one compiled graph, attention runs its forward again during backward. fullgraph=False avoids that."
        routes.fallback("costly", "attention in one graph", why)
    return results
