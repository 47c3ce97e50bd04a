"""The private parts of torch's tracer that code being traced has to ask."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.utils import _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


def constant(function: _Function) -> _Function:
    """As ``torch.compiler.assume_constant_result``, which imports the whole compiler as soon as it decorates."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def disabled(function: _Function) -> _Function:
    """As ``torch.compiler.disable``, but the compiler is imported only by the first call.

    Disabling a function anew in each call would make dynamo compile the caller again each time.
    """
    return cast(_Function, torch._disable_dynamo(function))


def cached_constant(function: _Function) -> _Function:
    """As ``functools.cache``, which dynamo would warn of and then trace through."""
    cached = functools.cache(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return cached(*args)

    return cast(_Function, constant(call))


def _translator() -> Any:
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None)


def forbids_graph_breaks() -> bool:
    """Whether the trace is under ``fullgraph=True``. An export without dynamo cannot break its graph either."""
    translator = _translator()
    return translator is None or translator.one_graph or getattr(translator, "error_on_graph_break", False)


def backend_name() -> str | None:
    translator = _translator()
    return translator and getattr(translator.output.compiler_fn, "__name__", None)


def are_fake(tensors: Sequence[torch.Tensor]) -> bool:
    return torch._guards.detect_fake_mode(tensors) is not None


def with_autograd() -> Any:
    """Autograd is switched off inside an operator's kernel. This context switches it on again."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
