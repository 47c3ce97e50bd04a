"""Records kernels while torch_npu captures a graph, and runs them again at each replay.

As on a card, a capture computes nothing and writes nothing, and a graph knows its tensors only by address.
cann/graphs.cpp keeps the streams and the order of the tasks.
"""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor

from . import internals, kernels, syncs
from .counting import CANN
from .memory import CPU, host_view
from .operands import Operands

_Compute = Callable[[Operands], Any]

_open_captures = ctypes.c_int.in_dll(CANN, "emulatorOpenCaptures")
# op-plugin takes their seed from NPUGeneratorImpl::philox_engine_inputs, which refuses during a capture.
_SEEDED_ON_THE_HOST = ("bernoulli", "randperm", "rrelu_with_noise")
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward", "convolution_overrideable")


class _Task(NamedTuple):
    operands: Operands
    compute: _Compute
    results: list[Tensor | None]  # Host views of the memory that the results go to.


_tasks: dict[int, list[_Task]] = {}


def install() -> None:
    CANN.emulatorGraphExists.restype = ctypes.c_bool
    CANN.emulatorOnReplay(_replay)
    kernels.HOOKS.append(_record_or_run)


def _record_or_run(operands: Operands, compute: _Compute, proceed: Callable[[], Any]) -> Any:
    if not _open_captures.value:
        return proceed()
    stream = ctypes.c_void_p(torch_npu.npu.current_stream(operands.device).npu_stream)
    if not (graph := CANN.emulatorGraphOf(stream)):
        return proceed()
    _refuse(operands)
    result, places = _allocate_results(operands, _rehearse(operands, compute))
    if graph not in _tasks:
        for destroyed in [each for each in _tasks if not CANN.emulatorGraphExists(each)]:
            del _tasks[destroyed]
    tasks = _tasks.setdefault(graph, [])
    CANN.emulatorSubmitKernel(stream, graph, len(tasks))
    tasks.append(_Task(_by_address(operands), compute, places))
    return result


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_uint)
def _replay(graph: int, number: int) -> int:
    operands, compute, places = _tasks[graph][number]
    try:
        with internals.no_torch_function(), internals.kernels_only():
            values = internals.tree_leaves(compute(operands))
            for place, value in zip(places, values, strict=False):
                if place is not None:
                    place.copy_(value)
    except Exception as error:  # An exception cannot pass through C, so torch_npu gets an error code and this text.
        return int(CANN.emulatorKernelFailed(f"{operands.name} failed in a replay: {error}".encode()))
    return 0


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in internals.tree_leaves(values) if isinstance(value, Tensor)]


def _refuse(operands: Operands) -> None:
    """Raise what a card raises for a call that cannot be captured."""
    name, given = operands.name, _tensors(operands.given)
    on_host = [tensor for tensor in given if tensor.is_cpu]
    if name == "copy_":  # Only a non-blocking copy of pinned memory is a task of the stream.
        waits = any(not (operands.kwargs["non_blocking"] and tensor.is_pinned()) for tensor in on_host)
    else:  # An index on the host is first copied to the card.
        waits = syncs.waits(name, *operands.given) or (len(on_host) < len(given) and any(t.dim() for t in on_host))
    if waits:
        raise RuntimeError(
            f"{name}: NPU function error: aclrtSynchronizeStream, error code is 107027\n"
            "Emulated CANN: the host cannot wait for a stream that is being captured"
        )
    if name in _CONVOLUTIONS and _convolves_through_aclop(given[0]):
        raise RuntimeError(
            "Cannot run aclop operators during NPU graph capture. Current working aclop is Conv2D. If you need this "
            "call to be captured, please try to set torch.npu.config.allow_internal_format = False."
        )
    if name.rstrip("_") in _SEEDED_ON_THE_HOST or operands.kwargs.get("keep_prob", 1) < 1:
        raise RuntimeError(f"{name}: Cannot call NPUGeneratorImpl::philox_engine_inputs during NPU graph capture.")
    if operands.convert is not host_view:  # The operator runs on copies, so that the CPU's autograd can follow it.
        raise NotImplementedError(f"{name} is not emulated during graph capture")


def _convolves_through_aclop(x: Tensor) -> bool:
    """The choice of op-plugin's `_calc_convolution`."""
    return x.dim() != 5 and (internals.allows_internal_formats() or not torch_npu.npu.is_jit_compile_false())


def _with_tensors(operands: Operands, replace: Callable[[Tensor], Tensor]) -> Operands:
    changed = copy.copy(operands)
    changed.args, changed.kwargs = internals.tree_map_only(Tensor, replace, (operands.args, operands.kwargs))
    return changed


def _rehearse(operands: Operands, compute: _Compute) -> Any:
    """Results of the right shapes and dtypes. Earlier kernels have not run, so an index may hold anything."""

    def stand_in(tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor) if tensor.dtype in (torch.int, torch.long) else tensor.clone()

    try:
        return compute(_with_tensors(operands, stand_in))
    except RuntimeError:
        if operands.operator.namespace != "aten":
            raise
    # The operator may refuse these values alone, as multinomial refuses zeros. A wrong shape fails again.
    shapes = _with_tensors(operands, lambda tensor: torch.empty_like(tensor, device="meta"))
    return operands.operator(*shapes.args, **shapes.kwargs)


def _allocate_results(operands: Operands, rehearsed: Any) -> tuple[Any, list[Tensor | None]]:
    """What the call returns, and where a replay must put each of the values that it computes."""
    schema, (args, kwargs) = internals.schema(operands.operator), operands.given
    if outs := [kwargs[argument.name] for argument in schema.arguments if argument.is_out]:
        for out, value in zip(_tensors(outs), _tensors(rehearsed), strict=True):
            if out.shape != value.shape:
                out.resize_(value.shape)
        operands.kwargs = internals.tree_map_only(Tensor, host_view, kwargs) | {
            key: value for key, value in operands.kwargs.items() if not _tensors(value)
        }
        result = None if not schema.returns else outs[0] if len(outs) == 1 else tuple(outs)
        return result, [host_view(out) for out in _tensors(outs)]
    if not schema.returns or schema.returns[0].alias_info is not None:  # It works in place.
        return args[0] if schema.returns else None, []
    first_on_host = kernels.FIRST_HOST_RESULT.get(operands.name)

    def allocate(value: Tensor) -> Tensor:
        return internals.empty(value.shape, dtype=value.dtype, device=operands.device)

    if first_on_host:
        result = (*internals.tree_map_only(Tensor, allocate, rehearsed[:first_on_host]), *rehearsed[first_on_host:])
    else:
        result = internals.tree_map_only(Tensor, allocate, rehearsed)
    values = internals.tree_leaves(result)
    return result, [host_view(value) if isinstance(value, Tensor) and value.device != CPU else None for value in values]


def _by_address(operands: Operands) -> Operands:
    """The operands without the card's tensors, which a graph does not keep alive."""
    # A scalar on the host is passed by value, so a later change to it does not reach the graph.
    scalars = {id(tensor) for tensor in _tensors(operands.given) if tensor.is_cpu and operands.name != "copy_"}
    kept = _with_tensors(operands, lambda t: t.clone() if id(t) in scalars and not t.dim() else t)
    kept.given = (), {}
    return kept
