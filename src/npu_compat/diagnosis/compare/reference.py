"""Recomputes one operator call on the CPU, from copies of its inputs."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.diagnosis.compare import rounding
from npu_compat.diagnosis.compare.rounding import Difference
from npu_compat.torch_internals import trial
from npu_compat.torch_internals.observers import OperatorCall
from npu_compat.torch_internals.torch_private import tree_leaves, tree_map_only

# Each float64 copy of this many elements takes 512 MiB of the host's memory.
_MOST_ELEMENTS = 2**26
# Another library's CPU kernel might draw random numbers or keep state, so a second call could change the job.
_NAMESPACES = ("aten", "torchvision")
# These allocate memory or describe it, so their results have no values to compare.
_NO_VALUES = re.compile(r"(new_)?empty|resize_|set_$|_unsafe_view|_?unsafe_split|record_stream|is_|sym_|_pin_memory")
# After their first result, these return a workspace whose contents each device chooses for itself.
_WITH_WORKSPACE = re.compile(r"_?(native_)?batch_norm|_embedding_bag|log_sigmoid|_ctc_loss|nll_loss|max_pool2d_with")
_HF32 = {"conv": re.compile("convolution"), "matmul": re.compile("mm$|matmul|linear|mv$")}


class NotComparable(Exception):
    """The message is the reason, and is the same for all calls that share it."""


def is_on_card(value: Any) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type == "npu"


def _short_name(operator: Any) -> str:
    return str(operator.overloadpacket.__name__)


@functools.cache
def computes(operator: Any) -> bool:
    """A view, an allocation or a question about a tensor's size computes nothing."""
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return not (is_view or operator.namespace in ("prim", "profiler") or _NO_VALUES.match(_short_name(operator)))


def _to_host(values: Any) -> Any:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    if any(tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized for tensor in tensors):
        raise NotComparable("a sparse, nested or quantised tensor")
    if sum(tensor.numel() for tensor in tensors) > _MOST_ELEMENTS:
        raise NotComparable(f"too large: over {_MOST_ELEMENTS:,} elements")
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), values)


def host_inputs(call: OperatorCall) -> OperatorCall:
    """The same call on the CPU. It must be made before the card's, which may write to its arguments."""
    name, arguments = _short_name(call.operator), call.arguments
    if call.operator.namespace not in _NAMESPACES:
        raise NotComparable("a collective" if "c10d" in call.operator.namespace else "fused, with no CPU reference")
    # Attention operators carry this tag, but draw nothing without dropout.
    is_random = torch.Tag.nondeterministic_seeded in call.operator.tags
    if is_random and ("attention" not in name or arguments.get("dropout_p")):
        raise NotComparable("random")
    if name.startswith("as_strided") or arguments.get("sorted") is False:
        raise NotComparable("its result depends on the layout or order that the device chose")
    if _WITH_WORKSPACE.match(name) and "backward" in name and not name.startswith("nll_loss"):
        raise NotComparable("it reads a workspace that only the card's kernel understands")
    on_host = tree_map_only(torch.device, lambda _: torch.device("cpu"), _to_host(arguments))
    if "half_to_float" in on_host:  # The CPU's softmax refuses this flag, and the reference is widened anyway.
        on_host["half_to_float"] = False
    return OperatorCall(call.operator, on_host)


def _results(call: OperatorCall, returned: Any) -> list[Any]:
    """What the call returned or, as an in-place foreach operator returns nothing, what it wrote."""
    results = tree_leaves(returned) if call.result_names() else []
    results = results[:1] if _WITH_WORKSPACE.match(_short_name(call.operator)) else results
    written = [tensor for tensor in tree_leaves(call.written()) if tensor is not None] if returned is None else []
    return [*results, *written]


def _with_values_for_indices(inputs: OperatorCall, results: list[Any]) -> list[Any]:
    """Among equal elements, sort, topk and max may name any. So the elements that the indices name are compared."""
    if inputs.result_names() != ["values", "indices"] or not inputs.arguments["self"].dim():
        return results
    values, indices = results
    source, dim = inputs.arguments["self"], inputs.arguments.get("dim", -1)
    kept = indices.long() if indices.dim() == source.dim() else indices.long().unsqueeze(dim)
    return [values, source.gather(dim, kept.clamp(0, source.shape[dim] - 1)).view_as(indices)]


def _matmul_gradients(gradient: Tensor, left: Tensor, right: Tensor, wanted: list[bool]) -> list[Any]:
    """torch_npu keeps matmul whole, where the CPU splits it up, so the CPU has no kernel for its gradient."""
    rows, columns = left if left.dim() > 1 else left[None], right if right.dim() > 1 else right[:, None]
    gradient = gradient if right.dim() > 1 else gradient.unsqueeze(-1)
    gradient = gradient if left.dim() > 1 else gradient.unsqueeze(-2)
    if columns.dim() == 2:  # A weight's gradient would otherwise be made once for each sample of the batch.
        rows, gradient = rows.flatten(0, -2), gradient.flatten(0, -2)
    return [
        (gradient @ columns.mH).sum_to_size(rows.shape).reshape(left.shape) if wanted[0] else None,
        (rows.mH @ gradient).sum_to_size(columns.shape).reshape(right.shape) if wanted[1] else None,
    ]


def _summed_like(gradient: Tensor | None, given: Tensor) -> Tensor | None:
    """The card's matmul leaves it to autograd to sum a gradient over the dimensions that were broadcast."""
    if gradient is None:
        return None
    return gradient.reshape(given.shape) if gradient.numel() == given.numel() else gradient.sum_to_size(given.shape)


def _recompute(inputs: OperatorCall, convert: Callable[[Tensor], Tensor], widen: bool) -> list[Any] | None:
    arguments = tree_map_only(Tensor, convert, inputs.arguments)
    if widen:
        arguments = tree_map_only(torch.dtype, rounding.widest, arguments)
    call = OperatorCall(inputs.operator, arguments)
    try:
        with trial.on(torch.device("cpu")):
            if _short_name(call.operator) == "matmul_backward":
                return _matmul_gradients(*arguments.values())
            return _with_values_for_indices(inputs, _results(call, call.run()))
    except trial.RefusedError:  # The CPU lacks this kernel or dtype. That must not stop the job.
        return None


def _uses_hf32(operator: Any) -> bool:
    """With HF32 on, the card rounds float32 inputs to about float16's precision, as TF32 does on CUDA."""
    npu = torch.npu  # type: ignore[attr-defined]
    return any(names.search(_short_name(operator)) and getattr(npu, unit).allow_hf32 for unit, names in _HF32.items())


def compare(call: OperatorCall, returned: Any, inputs: OperatorCall) -> Difference | None:
    """How the card's results differ from the CPU's beyond rounding, if they do."""
    actual = _with_values_for_indices(inputs, _to_host(_results(call, returned)))
    if _short_name(call.operator) == "matmul_backward":
        actual = [*map(_summed_like, actual, (inputs.arguments["self"], inputs.arguments["other"]))]
    hf32 = _uses_hf32(call.operator)

    def in_own_dtype() -> list[Any] | None:
        return _recompute(inputs, Tensor.clone, widen=False)

    exact = _recompute(inputs, rounding.widened, widen=True) or in_own_dtype()
    if exact is None:
        raise NotComparable("the CPU has no kernel for these arguments")
    if rounding.first_difference(actual, exact, [], hf32) is None:
        return None
    # A sum that cancels, or a step such as floor, magnifies rounding. Two more runs measure by how much.
    others = [in_own_dtype(), _recompute(inputs, rounding.perturbing(hf32), widen=True)]
    return rounding.first_difference(actual, exact, [other for other in others if other], hf32)
