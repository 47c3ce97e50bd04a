"""Computes the calls that break a rule of the card: exactly on the card where that is possible, or else on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.ascend import rules
from npu_compat.core import routes
from npu_compat.patches.operators import copies
from npu_compat.patches.operators.calls import finish, finish_with, rerun, tensors_of
from npu_compat.patches.operators.rare_tensors import FLOAT8
from npu_compat.torch_internals import dispatcher, generators, torch_private
from npu_compat.torch_internals.observers import OperatorCall

Way = Callable[[OperatorCall, torch.dtype], Any]

_TWO_FACTORS = {"mm", "bmm", "matmul", "mv", "dot"}
_ADDED_PRODUCTS = {"addmm": torch.mm, "addmv": torch.mv, "baddbmm": torch.bmm}
PRODUCTS = frozenset({*_TWO_FACTORS, *_ADDED_PRODUCTS, "vdot", "addbmm", "_addmm_activation"})
# These only move elements, so they can move their bits, or their real and imaginary parts.
MOVERS = frozenset(
    {
        "index", "index_select", "gather", "take", "masked_select", "roll", "flip", "cat", "stack", "repeat", "tril",
        "triu", "where", "fill", "masked_fill", "masked_scatter", "index_fill", "index_copy", "index_put",
        "_index_put_impl",
    }
)  # fmt: skip
# An integer result of these is in the range of their input, so a wider integer type gives the same one.
_KEEP_THE_RANGE = MOVERS | {
    "max", "min", "sign", "sgn", "remainder", "gcd", "arange", "bucketize", "searchsorted", "erf", "erfc", "exp",
    "expm1", "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d",
}  # fmt: skip
_BITS = {1: torch.uint8, 8: torch.int64}  # By the size of an element.
_TAKE_HOST_INDICES = ("index", "index_put", "_index_put_impl", "_ctc_loss")


def family_of(name: str) -> str:
    """The name that the forms of an operator share: add, for aten::add_.Tensor."""
    return name.rpartition("::")[2].partition(".")[0].removesuffix("_")


def wrong_result_dtypes(own: rules.OperatorRules) -> frozenset[torch.dtype]:
    """The dtypes for which the result has another dtype than on CUDA. pooling.py mends the indices of pools."""
    return frozenset() if "pool" in own.name else frozenset(own.gives)


def needed_for(name: str) -> frozenset[torch.dtype]:
    """The dtypes in which the operator needs another way. Neither CUDA nor the card multiplies integer matrices."""
    own = rules.of(name)
    dtypes = (own.refused - FLOAT8) | wrong_result_dtypes(own)
    if family_of(name) in PRODUCTS:
        return frozenset(dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    return dtypes


def way_for(
    operator: Any, own: rules.OperatorRules, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[], Any] | None:
    """What computes this call, or None if the card's own kernel gives CUDA's answer."""
    if own.name == "to.dtype":  # torch_npu keeps float64 if the device is named too.
        return functools.partial(torch.ops.aten.to.device, args[0], args[0].device, *args[1:], **kwargs)
    dtype = own.refused_dtype(args, kwargs)
    first = next(iter(tensors_of(args)), None)
    if dtype is None and first is not None and first.dtype in wrong_result_dtypes(own):
        dtype = first.dtype
    if dtype is None and not own.has_too_many_dimensions(args, kwargs):
        return None
    if own.name in rules.CASTS:
        return functools.partial(copies.copy if own.name == "copy_" else copies.cast, *args, **kwargs)
    call = OperatorCall(operator, dict(zip(dispatcher.argument_names(operator), args, strict=False), **kwargs))
    if dtype is None:
        return functools.partial(_in_fewer_dimensions, call)
    return functools.partial(way_for_dtype(operator, dtype), call, dtype)


@functools.cache
def way_for_dtype(operator: Any, dtype: torch.dtype) -> Way:
    """The first way in `_WAYS` that suits the operator and the dtype that the card refuses."""
    own, family = rules.of(operator.name()), family_of(operator.name())
    family = "_foreach" if family.startswith("_foreach") else family
    suitable = (way for way, families, takes in _WAYS if (families is None or family in families) and takes(own, dtype))
    return next(suitable, on_cpu)


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and not dtype.is_complex


def _wider(own: rules.OperatorRules, dtype: torch.dtype) -> torch.dtype | None:
    """A dtype that holds each value of `dtype`, and that the operator takes."""
    candidates: tuple[torch.dtype, ...] = ()
    picks_pixels = dtype is torch.uint8 and "nearest" in own.name  # Those operators take no integers.
    computes_in_float8 = dtype in FLOAT8 and family_of(own.name) not in MOVERS
    if dtype in (torch.float16, torch.bfloat16) or picks_pixels or computes_in_float8:
        candidates = (torch.float32,)
    elif dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32):
        candidates = (torch.int32, torch.int64)
    return next((wide for wide in candidates if wide not in own.refused and wide not in own.gives), None)


def _widened(call: OperatorCall, dtype: torch.dtype) -> Any:
    name = call.operator.name()
    wide = _wider(rules.of(name), dtype)
    promotes = any(tensor.dtype is wide and tensor.dim() for tensor in tensors_of(call.arguments.values()))
    asked = {"dtype": wide} if call.arguments.get("dtype") is dtype else {}
    written, result = rerun(call, lambda tensor: tensor.to(wide) if tensor.dtype is dtype else tensor, **asked)
    # These give positions or float32 statistics, whatever the input's dtype is.
    keeps_its_dtype = family_of(name) in ("bucketize", "searchsorted", "batch_norm_stats")

    def narrowed(tensor: Tensor) -> Tensor:
        is_promoted = promotes and family_of(name) not in MOVERS
        return tensor.to(dtype) if tensor.dtype is wide and not (is_promoted or keeps_its_dtype) else tensor

    if isinstance(result, tuple) and wide is torch.int64:  # The second result is the indices.
        return narrowed(result[0]), *result[1:]
    return finish(call, (written, torch_private.tree_map_only(Tensor, narrowed, result)))


def _with_one_dtype(call: OperatorCall, dtype: torch.dtype) -> OperatorCall:
    """The call with its data promoted, as cat does with tensors of several dtypes."""
    data = [tensor for tensor in tensors_of(call.arguments.values()) if tensor.dim()]
    if family_of(call.operator.name()) not in ("cat", "stack"):
        return call
    common = functools.reduce(torch.promote_types, {tensor.dtype for tensor in data} or {dtype})
    return OperatorCall(call.operator, {**call.arguments, "tensors": [t.to(common) for t in call.arguments["tensors"]]})


def _fill_value(call: OperatorCall, dtype: torch.dtype, convert: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The `value` argument of an operator such as masked_fill, converted like the data."""
    value = call.arguments.get("value")
    if value is None:
        return {}
    if isinstance(value, Tensor):
        return {"value": convert(value.to(dtype))}
    exact = torch.tensor(value, dtype=torch.complex128 if dtype.is_complex else torch.float64, device="cpu")
    return {"value": convert(exact.to(dtype)).item()}


def _has_bits(own: rules.OperatorRules, dtype: torch.dtype) -> bool:
    """Whether the operator takes an integer dtype of the same size."""
    return not _is_integer(dtype) and _BITS.get(dtype.itemsize) not in (None, *own.refused)


def _as_bits(call: OperatorCall, dtype: torch.dtype) -> Any:
    call, bits = _with_one_dtype(call, dtype), _BITS[dtype.itemsize]
    first = next(tensor for tensor in tensors_of(call.arguments.values()) if tensor.dtype is not torch.bool)
    if call.arguments.get("accumulate") or first.dtype is not dtype:
        return on_cpu(call, dtype)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.view(bits) if tensor.dtype is dtype else tensor

    return finish(call, rerun(call, convert, **_fill_value(call, dtype, convert)), lambda tensor: tensor.view(dtype))


def _part(index: int, tensor: Tensor) -> Tensor:
    """The real (0) or imaginary (1) part, in memory of its own."""
    return torch.view_as_real(tensor.resolve_conj())[..., index].clone() if tensor.is_complex() else tensor


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], -1))


def _by_parts(call: OperatorCall, dtype: torch.dtype) -> Any:
    call = _with_one_dtype(call, dtype)
    if not tensors_of(call.arguments.values())[0].is_complex():
        return on_cpu(call, dtype)
    converts = [functools.partial(_part, index) for index in (0, 1)]
    (real_written, real), (written, result) = (rerun(call, each, **_fill_value(call, dtype, each)) for each in converts)
    return finish(call, (list(map(_joined, real_written, written)), None if result is None else _joined(real, result)))


def _magnitude(call: OperatorCall, dtype: torch.dtype) -> Tensor:
    """Scaled by the larger part, so that the squares neither overflow nor vanish."""
    real, imaginary = (_part(index, tensors_of(call.arguments.values())[0]).abs() for index in (0, 1))
    large, small = torch.maximum(real, imaginary), torch.minimum(real, imaginary)
    return finish_with(call, large * (1 + (small / large).nan_to_num(0).square()).sqrt())


def _norm_of_magnitudes(call: OperatorCall, dtype: torch.dtype) -> Any:
    """The gradient of the infinity norm looks for it among the magnitudes, so both must be rounded alike."""
    if call.arguments.get("dtype") not in (None, dtype):
        return on_cpu(call, dtype)
    return finish(call, rerun(call, lambda tensor: tensor.abs() if tensor.is_complex() else tensor, dtype=None))


def _product_by_parts(call: OperatorCall, dtype: torch.dtype) -> Any:
    family, outs = family_of(call.operator.name()), dispatcher.out_names(call.operator)
    *added, left, right = tensors_of(value for name, value in call.arguments.items() if name not in outs)
    if any(tensor.dtype is not dtype for tensor in (*added, left, right)):
        return on_cpu(call, dtype)  # For its error message.
    multiply: Any = _ADDED_PRODUCTS.get(family) or getattr(torch, family)
    a, b, c, d = (_part(index, factor) for factor in (left, right) for index in (0, 1))
    product = _joined(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))
    if added:
        product = product * call.arguments.get("alpha", 1)
        beta = call.arguments.get("beta", 1)
        if beta:  # With beta = 0, NaN in the added tensor is ignored.
            product = product + added[0].expand_as(product) * beta
    return finish_with(call, product)


def _unchanged(call: OperatorCall, dtype: torch.dtype) -> Tensor:
    return finish_with(call, call.arguments["self"].clone())


def _read_on_the_host(call: OperatorCall, dtype: torch.dtype) -> Any:
    return call.arguments["self"].cpu().item()


def _generic_kernel(call: OperatorCall, dtype: torch.dtype | None = None) -> Any:
    """torch's kernel for any device: a loop over the tensors of a foreach operator, or `fill_` for `ones`."""
    return OperatorCall(dispatcher.generic_form(call.operator), call.arguments).run()


def _repeat_by_index(call: OperatorCall, dtype: torch.dtype) -> Tensor:
    tensor, repeats, dim = call.arguments["self"], call.arguments["repeats"], call.arguments.get("dim")
    if dim is None or not tensor.dim():
        tensor, dim = tensor.flatten(), 0
    positions = torch.arange(tensor.shape[dim], device=tensor.device)
    positions = positions.repeat_interleave(repeats, output_size=call.arguments.get("output_size"))
    return torch.index_select(tensor, dim, positions)


def _matmul_backward(call: OperatorCall, dtype: torch.dtype | None = None) -> Any:
    """torch_npu differentiates matmul with an operator of its own, which the CPU lacks."""
    grad, left, right, wanted = call.arguments.values()
    if grad is None:
        return None, None
    rows = left if left.dim() > 1 else left[None]
    columns = right if right.dim() > 1 else right[:, None]
    grad = grad.reshape(*torch.broadcast_shapes(rows.shape[:-2], columns.shape[:-2]), rows.shape[-2], columns.shape[-1])
    return (
        (grad @ columns.mH).sum_to_size(rows.shape).reshape(left.shape) if wanted[0] else None,
        (rows.mH @ grad).sum_to_size(columns.shape).reshape(right.shape) if wanted[1] else None,
    )


def _in_fewer_dimensions(call: OperatorCall) -> Any:
    family, outs = family_of(call.operator.name()), dispatcher.out_names(call.operator)
    inputs = tensors_of(value for name, value in call.arguments.items() if name not in outs)
    if family == "matmul_backward":
        return _matmul_backward(call)
    if family.startswith("_foreach"):
        return _generic_kernel(call)
    if family in ("clone", "contiguous"):
        return copies.cast(inputs[0], inputs[0].dtype)
    if family == "matmul" and min(tensor.dim() for tensor in inputs) > 1:
        batch = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in inputs))
        product = torch.bmm(*(tensor.expand(*batch, -1, -1).flatten(0, -3) for tensor in inputs))
        return finish_with(call, product.view(*batch, *product.shape[1:]))
    if inputs and (torch.Tag.pointwise in call.operator.tags or family in ("fill", "normal", "uniform", "masked_fill")):
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in inputs))
        empty = {name: call.arguments[name].new_empty(0) for name in outs}

        def flat(tensor: Tensor) -> Tensor:
            return tensor.expand(shape).reshape(-1) if tensor.dim() and tensor.numel() else tensor

        flattened = rerun(OperatorCall(call.operator, {**call.arguments, **empty}), flat)
        return finish(call, flattened, lambda tensor: tensor.view(shape))
    return on_cpu(call, None)


def on_cpu(call: OperatorCall, dtype: torch.dtype | None) -> Any:
    """`dtype` is the one that the card refuses, or None where it refuses the rank."""
    family, tensors = family_of(call.operator.name()), tensors_of(call.arguments.values())
    devices = sorted({str(tensor.device) for tensor in tensors if tensor.dim()})
    if len(devices) > 1 and family not in _TAKE_HOST_INDICES:
        raise RuntimeError(f"{family}: expected all tensors to be on the same device, but found {devices}")
    card = next((tensor.device for tensor in tensors if not tensor.is_cpu), call.arguments.get("device"))
    what = "high-rank" if dtype is None else "complex" if dtype.is_complex else str(dtype).removeprefix("torch.")
    why = f"the NPU has no {what} kernel for {family}, so that and other such operators run on the CPU."
    routes.fallback("cpu", what, why)
    replaced = {"device": torch.device("cpu"), "generator": None}
    seed = None
    if torch.Tag.nondeterministic_seeded in call.operator.tags:  # On the CPU it still follows the card's generator.
        seed = int(torch.randint(2**31 - 1, (), device=card, generator=call.arguments.get("generator")))
    with generators.drawing_from(torch.device("cpu"), seed):
        outcome = rerun(call, Tensor.cpu, **{name: replaced[name] for name in replaced.keys() & call.arguments.keys()})
    return finish(call, outcome, lambda tensor: tensor.to(card))


# Each row is a way, the operators that it serves (None for all), and a test of the operator's rules and the dtype.
_WAYS: tuple[tuple[Way, Collection[str] | None, Callable[[rules.OperatorRules, torch.dtype], object]], ...] = (
    (_matmul_backward, ["matmul_backward"], lambda own, dtype: True),
    (_repeat_by_index, ["repeat_interleave"], lambda own, dtype: True),
    (_generic_kernel, ["_foreach", "ones"], lambda own, dtype: True),
    (_read_on_the_host, ["_local_scalar_dense"], lambda own, dtype: True),
    (_unchanged, ["ceil", "trunc", "round"], lambda own, dtype: _is_integer(dtype) and "decimals" not in own.name),
    (_by_parts, MOVERS, lambda own, dtype: dtype.is_complex),
    (_magnitude, ["abs"], lambda own, dtype: dtype is torch.complex64),
    (_norm_of_magnitudes, ["linalg_vector_norm"], lambda own, dtype: dtype is torch.complex64),
    (_product_by_parts, [*_TWO_FACTORS, *_ADDED_PRODUCTS], lambda own, dtype: dtype is torch.complex64),
    (_widened, _KEEP_THE_RANGE, _wider),
    (_widened, None, lambda own, dtype: not _is_integer(dtype) and _wider(own, dtype)),
    (_as_bits, MOVERS, _has_bits),
)
