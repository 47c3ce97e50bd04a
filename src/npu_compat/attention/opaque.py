"""The operator that stands for a whole attention call, or for a fused layer, in a compiled graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.attention import host_copies
from npu_compat.kernels.precision import autocast_dtype
from npu_compat.torch_internals import compiler, generators

_TENSOR, _SIZE = object(), object()  # These mark the arguments that are inputs of the graph.


class _TracedCall(NamedTuple):
    """What is constant about a call."""

    function: Callable[..., Any]
    describe: Callable[..., tuple[Any, bool]]
    structure: Any
    leaves: list[Any]
    autocast: torch.dtype | None

    def run(self, function: Callable[..., Any], tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        given: dict[int, Iterator[Any]] = {id(_TENSOR): iter(tensors), id(_SIZE): iter(sizes)}
        leaves = [next(given[id(leaf)]) if id(leaf) in given else leaf for leaf in self.leaves]
        args, kwargs = compiler.tree_unflatten(leaves, self.structure)
        # A compiled graph runs with autocast off, since it holds the casts that it could see.
        with torch.autocast(tensors[0].device.type, self.autocast, enabled=self.autocast is not None):
            return function(*args, **kwargs)


# An operator takes no Python objects, so it is given a place in this list.
_CALLS: list[_TracedCall] = []


def call(function: Callable[..., Any], describe: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    leaves, structure = compiler.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not compiler.are_fake(tensors):  # A back end such as "eager" runs dynamo's graph as it is.
        return function(*args, **kwargs)
    results, is_random = describe(*args, **kwargs)
    traced = _TracedCall(function, describe, structure, list(map(_constant, leaves)), autocast_dtype(tensors[0]))
    if traced not in _CALLS:
        _CALLS.append(traced)
    sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
    # With its seed as an input the operator is a pure function, which the compiler may run twice.
    seed = torch.randint(2**62, (), device="cpu") if is_random else None
    out, *others = _forward(_CALLS.index(traced), tensors, sizes, seed)
    return out if isinstance(results, Tensor) else (out, *(other.detach() for other in others))


def _constant(leaf: Any) -> Any:
    if isinstance(leaf, torch.SymFloat):
        return float(leaf)
    return _TENSOR if isinstance(leaf, Tensor) else _SIZE if isinstance(leaf, torch.SymInt) else leaf


def _as_list(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _run(number: int, tensors: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None) -> list[Tensor]:
    host_copies.invalidate_all()  # Compiled code refills its buffers without counting a version.
    with generators.drawing_from(tensors[0].device, None if seed is None else int(seed)):
        return _as_list(_CALLS[number].run(_CALLS[number].function, tensors, sizes))


# Compat: torch < 2.7. It cannot infer a schema from `list[Tensor]`, so the schemas are written out.
_ARGUMENTS = "SymInt number, Tensor[] tensors, SymInt[] sizes, Tensor? seed"
_FORWARD_SCHEMA = f"({_ARGUMENTS}) -> Tensor[]"
_BACKWARD_SCHEMA = f"({_ARGUMENTS}, SymInt[] wanted, Tensor grad) -> Tensor[]"


@torch.library.custom_op("npu_compat::opaque", mutates_args=(), schema=_FORWARD_SCHEMA)
def _forward(number: int, tensors: list[Tensor], sizes: list[int], seed: Tensor | None) -> list[Tensor]:
    with torch.no_grad():
        return [result.contiguous() for result in _run(number, tensors, sizes, seed)]


@_forward.register_fake
def _empty_results(number: int, tensors: list[Tensor], sizes: list[int], seed: Tensor | None) -> list[Tensor]:
    return _as_list(_CALLS[number].run(_CALLS[number].describe, tensors, sizes)[0])


@torch.library.custom_op("npu_compat::opaque_backward", mutates_args=(), schema=_BACKWARD_SCHEMA)
def _backward(
    number: int, tensors: list[Tensor], sizes: list[int], seed: Tensor | None, wanted: list[int], grad: Tensor
) -> list[Tensor]:
    with compiler.with_autograd(), torch.enable_grad():
        tensors = [tensor.detach().requires_grad_(place in wanted) for place, tensor in enumerate(tensors)]
        out = _run(number, tensors, sizes, seed)[0]
        grads = torch.autograd.grad(out, [tensors[place] for place in wanted], grad, materialize_grads=True)
    return [each.detach().contiguous() for each in grads]


@_backward.register_fake
def _empty_grads(
    number: int, tensors: list[Tensor], sizes: list[int], seed: Tensor | None, wanted: list[int], grad: Tensor
) -> list[Tensor]:
    return [tensors[place].new_empty(tensors[place].shape) for place in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.number, tensors, ctx.sizes, seed = inputs
    ctx.wanted = [place for place, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.save_for_backward(seed, *tensors)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    seed, *tensors = ctx.saved_tensors
    found = dict(zip(ctx.wanted, _backward(ctx.number, tensors, ctx.sizes, seed, ctx.wanted, grads[0]), strict=True))
    return None, [found.get(place) for place in range(len(tensors))], None if ctx.sizes else [], None


_forward.register_autograd(_differentiate, setup_context=_save)
