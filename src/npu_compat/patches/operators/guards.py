"""Wraps the operators that ascend/card_rules.tsv names, and sends the calls that break a rule to a fallback.

A guard is a kernel written in Python, which costs some microseconds for each call. So the operators that every model
calls are guarded only from the moment when a dtype or rank that they refuse first reaches a card. rare_tensors.py
reports that moment.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from npu_compat.ascend import rules
from npu_compat.core.edits import Edits
from npu_compat.patches.operators import fallbacks, rare_tensors
from npu_compat.patches.operators.rare_tensors import FLOAT8, PLAIN_RANK, SMALL_INTEGERS
from npu_compat.torch_internals import dispatcher, registry, torch_private

_EVERYDAY = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool})
_COMPLEX = frozenset({torch.complex64, torch.complex128})
# With the element-wise operators, these are guarded late.
_FREQUENT = fallbacks.PRODUCTS | {
    "convolution", "_convolution", "convolution_backward", "matmul_backward", "cat", "_chunk_cat", "masked_fill",
    "embedding_dense_backward", "linalg_vector_norm", "ones", "arange", "normal", "uniform", "tril", "triu",
    "native_dropout", "native_dropout_backward", "_local_scalar_dense", "to",
}  # fmt: skip
# The result of these can have a rare dtype although no argument on the card has it. Most take it from a scalar on the
# CPU. The frequent operators of this kind have a cheaper wrapper, in sources.py.
_MAKE_A_DTYPE = (
    "where.self", "pow.Tensor_Tensor", "pow.Scalar", "maximum", "minimum", "fmax", "fmin", "clamp.Tensor",
    "clamp_min.Tensor", "clamp_max.Tensor", "floor_divide", "remainder.Tensor", "fmod.Tensor", "atan2", "hypot",
    "copysign.Tensor", "xlogy.Tensor", "special_xlog1py", "special_zeta", "logaddexp", "logaddexp2", "nextafter",
    "igamma", "igammac", "frexp.Tensor", "bincount", "bucketize.Tensor", "searchsorted.Tensor",
    *(f"_foreach_{name}.Scalar{form}" for name in ("add", "sub", "mul", "div", "pow") for form in ("", "List")),
)  # fmt: skip
# The result of these can have several dimensions more than any argument.
_RAISE_THE_RANK = ("index.Tensor", "diag_embed", "tensordot", "inner")
# These can also compute in such a rank themselves, so it is worked out from their arguments.
_INNER_RANKS: dict[str, Callable[..., int]] = {
    "einsum": lambda equation, tensors, **_: _einsum_rank(equation, tensors),
    "cartesian_prod": len,
    "meshgrid": len,
    "meshgrid.indexing": lambda tensors, **_: len(tensors),
}
# CUDA too has few kernels for float8, so only the casts and these are guarded for it.
_FLOAT8_OPERATORS = fallbacks.MOVERS | {"zero", "zeros", "ones", "full", "clone"}
# torch_npu's own autograd kernels for these raise an error for complex tensors.
_WITHOUT_COMPLEX_GRADIENTS = ("matmul", "fft_fftshift", "fft_ifftshift")
# Allocations and views reach no kernel of CANN.
_WITHOUT_A_LAUNCH = ("empty", "resize", "set_", "is_", "record_stream", "_pin_memory", "to.", "_to_copy")
# torch_npu has autograd kernels for these, but they and their gradients only call other operators.
_PASS_THE_DISPATCHER = ("matmul", "gather")
# torch has nothing that runs on a card to put in place of torch_npu's autograd kernels for these.
_WITHOUT_A_FORMULA = ("matmul_backward", "lstm", "gru")


def start(edits: Edits) -> None:
    early = set(filter(_is_guarded_from_the_start, _named_in_the_table()))
    _guard(edits, early)
    _record_results(edits, (*_MAKE_A_DTYPE, *_RAISE_THE_RANK))
    for name, rank_of in _INNER_RANKS.items():
        with _unless_replaced():
            registry.wrap_kernel(edits, dispatcher.find(name), functools.partial(_expecting_a_rank, rank_of))
    late = _LateGuards(early)
    edits.on_undo(late.edits.undo)
    rare_tensors.listen(edits, late.follow)


class _LateGuards:
    """The guards that the rare dtypes and ranks of this process have called for."""

    def __init__(self, early: set[str]) -> None:
        self.edits = Edits()
        self._early = early
        self._guarded: set[str] = set()
        self._dtypes: frozenset[torch.dtype] = frozenset()
        self._rank = PLAIN_RANK

    def follow(self, dtypes: frozenset[torch.dtype], rank: int) -> None:
        if not dtypes and rank == PLAIN_RANK:
            self.edits.undo()
            self._guarded.clear()
        if dtypes & _COMPLEX:
            dtypes |= {*_COMPLEX, torch.float64}  # The parts and the magnitude of a complex tensor are not recorded.
        new = dtypes - self._dtypes
        names = [name for name in _named_in_the_table() if fallbacks.needed_for(name) & new] if new else []
        if new & FLOAT8:
            names += [*rules.CASTS, *_kernels(lambda name: fallbacks.family_of(name) in _FLOAT8_OPERATORS)]
        if rank > self._rank:
            names += _kernels(lambda name: rules.of(name).most_dimensions < rank, *rules.CASTS)
        _guard(self.edits, set(names) - self._early - self._guarded)
        self._guarded.update(names)
        if new & _COMPLEX:
            _use_torchs_complex_gradients(self.edits)
        if rank > self._rank == PLAIN_RANK:  # From here on, indexing with None can cross a limit.
            _record_results(self.edits, ["unsqueeze"])
        self._dtypes, self._rank = dtypes, rank


def _named_in_the_table() -> list[str]:
    return [name for name in rules.rows_by_operator() if name != rules.EVERY]


def _is_guarded_from_the_start(name: str) -> bool:
    needs = fallbacks.needed_for(name)
    if needs & _EVERYDAY or (fallbacks.wrong_result_dtypes(rules.of(name)) and name != "to.dtype"):
        return True
    # An extension can make a rare tensor unseen, so the operators that few models call are not left to wait.
    if not needs & {torch.complex64, *SMALL_INTEGERS} or name.startswith("_foreach"):
        return False
    operator = dispatcher.find(name)
    is_frequent = operator is None or torch.Tag.pointwise in operator.tags or fallbacks.family_of(name) in _FREQUENT
    return not is_frequent and not _is_guarded_above_autograd(operator)


def _is_guarded_above_autograd(operator: Any) -> bool:
    """Whether torch_npu calls CANN from its own autograd kernel of this operator, or from that kernel's gradient."""
    name = operator.name().partition("::")[2]
    if name in _PASS_THE_DISPATCHER or operator.namespace != "aten":
        return False
    if name.startswith(_WITHOUT_A_FORMULA):
        return registry.CAN_CALL_A_REPLACED_KERNEL
    return registry.has_kernel(operator, registry.AUTOGRAD) or name == "to.dtype"


def _use_torchs_complex_gradients(edits: Edits) -> None:
    for operator in map(dispatcher.find, _WITHOUT_COMPLEX_GRADIENTS):
        formula = dispatcher.generic_form(operator)
        with _unless_replaced():
            registry.intercept(edits, operator, lambda first, *rest: first.is_complex(), formula, above_autograd=True)


def _record_results(edits: Edits, names: Iterable[str]) -> None:
    for name in names:
        with _unless_replaced():
            registry.wrap_kernel(edits, dispatcher.find(name), _recording_the_result)


def _recording_the_result(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = proceed(*args, **kwargs)
    for tensor in result if isinstance(result, tuple | list) else [result]:
        rare_tensors.record(tensor)
    return result


def _expecting_a_rank(rank_of: Callable[..., int], proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    rare_tensors.expect_rank(rank_of(*args, **kwargs))
    return proceed(*args, **kwargs)


def _einsum_rank(equation: str, tensors: list[torch.Tensor]) -> int:
    """torch gives every operand a dimension for each letter, and for each that an ellipsis stands for."""
    terms = equation.partition("->")[0].split(",")
    unnamed = (tensor.ndim - sum(map(str.isalpha, term)) for term, tensor in zip(terms, tensors, strict=False))
    return len(set(filter(str.isalpha, equation))) + max(unnamed, default=0)


def _kernels(wanted: Callable[[str], bool], *more: str) -> list[str]:
    """The wanted operators among those that launch a kernel of CANN's."""
    names = filter(wanted, (*dispatcher.names_with_a_kernel("aten", registry.NPU), *more))
    # The sdpa patch takes any rank itself, and before torch 2.9 a guard would put torch's unfused formula in its place.
    left_alone = (*_WITHOUT_A_LAUNCH, "scaled_dot_product_attention")
    return [name for name in names if not name.startswith(left_alone) and not dispatcher.is_view(name)]


def _unless_replaced() -> contextlib.suppress:
    """The card's rules say nothing about a kernel that another package has put in place of CANN's."""
    return contextlib.suppress(registry.OccupiedError)


def _guard(edits: Edits, names: Iterable[str]) -> None:
    for name in names:
        operator = dispatcher.find(name)
        if operator is not None:
            own = rules.of(name)
            plain = (_EVERYDAY | SMALL_INTEGERS) - own.refused - fallbacks.wrong_result_dtypes(own)
            handler = functools.partial(_check, operator, own, plain)
            with _unless_replaced():
                registry.wrap_kernel(edits, operator, handler, _is_guarded_above_autograd(operator))


def _check(
    operator: Any,
    own: rules.OperatorRules,
    plain: frozenset[torch.dtype],
    proceed: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    for value in rules.leaves((*args, *kwargs.values())):
        if isinstance(value, torch.Tensor):
            if value.dtype not in plain or value.dim() > PLAIN_RANK:
                rare_tensors.record(value)
                break
        elif type(value) is torch.dtype and value not in plain:
            break
    else:
        return proceed(*args, **kwargs)
    way = fallbacks.way_for(operator, own, args, kwargs)
    if way is None:
        return proceed(*args, **kwargs)
    with torch_private.no_autocast():
        return way()
