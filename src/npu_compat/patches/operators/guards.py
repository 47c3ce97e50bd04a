"""Stands before the operators that ascend/card_rules.tsv names, and sends the calls that break a rule another way.

A guard is a kernel written in Python, which costs some microseconds for each call. So the operators that every model
calls are guarded only from the moment when a dtype or rank that they refuse first reaches a card. sources.py and the
wrappers of ``.to`` and the factories report that moment.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from npu_compat.ascend import rules
from npu_compat.core.edits import Edits
from npu_compat.patches.operators import copies, fallbacks
from npu_compat.torch_internals import dispatcher, registry, torch_private

UNSEEN: set[object] = set()
"""The rare dtypes that have not reached a card yet. It is empty while the patch is off."""
PLAIN_RANK = min(int(row.result) for row in rules.all_rows() if row.rule == "dimensions")
"""Every operator takes a tensor with this many dimensions."""

_EVERYDAY = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.int64})
_SMALL_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_FLOAT64: frozenset[object] = frozenset({torch.float64, float})
_COMPLEX: frozenset[object] = frozenset({torch.complex64, torch.complex128, complex})
# The dtypes of a group are guarded together.
_GROUPS: tuple[frozenset[object], ...] = (
    _FLOAT64,
    _COMPLEX,
    copies.FLOAT8,
    *(frozenset({dtype}) for dtype in _SMALL_INTEGERS),
)
# With the element-wise operators, these are guarded late.
_FREQUENT = fallbacks.PRODUCTS | {
    "convolution", "_convolution", "convolution_backward", "matmul_backward", "cat", "_chunk_cat", "masked_fill",
    "embedding_dense_backward", "linalg_vector_norm", "ones", "arange", "normal", "uniform", "tril", "triu",
    "native_dropout", "native_dropout_backward", "_local_scalar_dense", "to",
}  # fmt: skip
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

_edits: Edits | None = None  # While the patch is on.
_guarded: set[str] = set()
_highest_rank = PLAIN_RANK
_lock = threading.RLock()


def start(edits: Edits) -> None:
    global _edits
    _edits = edits
    edits.on_undo(_stop)
    UNSEEN.update(*_GROUPS)
    _guard(name for name in rules.rows_by_operator() if name != rules.EVERY and _is_guarded_from_the_start(name))


def _stop() -> None:
    global _edits, _highest_rank
    _edits, _highest_rank = None, PLAIN_RANK
    UNSEEN.clear()
    _guarded.clear()


def is_on() -> bool:
    return _edits is not None


def _is_guarded_from_the_start(name: str) -> bool:
    needs = fallbacks.needed_for(name)
    if needs & _EVERYDAY or (fallbacks.wrong_result_dtypes(rules.of(name)) and name != "to.dtype"):
        return True
    # Every float64 tensor is reported, but `x * 1j` and `x > 0` are not.
    if not needs & {torch.complex64, *_SMALL_INTEGERS} or name.startswith("_foreach"):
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


def notice(tensor: Any) -> Any:
    """Report a new tensor, which is returned."""
    if type(tensor) is torch.Tensor and tensor.dtype not in UNSEEN and tensor.ndim <= _highest_rank:
        return tensor
    if not isinstance(tensor, torch.Tensor) or _edits is None:
        return tensor
    with torch_private.subclasses_as_plain_tensors():
        is_on_card = not tensor.is_cpu and tensor.device.type == "npu"
        # A float64 or complex scalar on the CPU gives its dtype to an integer or scalar tensor on a card.
        is_wide_scalar = not tensor.dim() and (tensor.dtype is torch.float64 or tensor.dtype.is_complex)
        if tensor.dtype in UNSEEN and (is_on_card or is_wide_scalar) and not (is_wide_scalar and _is_loss_scale()):
            expect(tensor.dtype)
        if is_on_card and tensor.dim() > _highest_rank:
            expect_rank(tensor.dim())
    return tensor


def _is_loss_scale() -> bool:
    """GradScaler inverts its scale in float64 at each step, which a card can do."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("npu_compat."):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").endswith("grad_scaler"))


def expect(dtype: object) -> None:
    """Guard every operator that refuses this dtype."""
    with _lock:
        if dtype not in UNSEEN:
            return
        (group,) = (group for group in _GROUPS if dtype in group)
        if group is copies.FLOAT8:
            _guard([*rules.CASTS, *(name for name in _kernels() if fallbacks.family_of(name) in _FLOAT8_OPERATORS)])
        else:
            _guard(
                name for name in rules.rows_by_operator() if name != rules.EVERY and fallbacks.needed_for(name) & group
            )
        UNSEEN.difference_update(group)
        if group is _COMPLEX:
            expect(torch.float64)  # The parts and the magnitude of a complex128 tensor are not reported.
            _use_torchs_complex_gradients()


def _use_torchs_complex_gradients() -> None:
    assert _edits is not None
    for operator in map(dispatcher.find, _WITHOUT_COMPLEX_GRADIENTS):
        formula = dispatcher.generic_form(operator)
        registry.intercept(_edits, operator, lambda first, *rest: first.is_complex(), formula, above_autograd=True)


def expect_rank(rank: int) -> bool:
    """Guard every operator that refuses this many dimensions. False if they were guarded already."""
    global _highest_rank
    with _lock:
        if _edits is None or rank <= _highest_rank:
            return False
        if _highest_rank == PLAIN_RANK:  # From here on, indexing with None can cross a limit.
            registry.wrap_kernel(_edits, torch.ops.aten.unsqueeze.default, _noticing_the_result)
        _guard(name for name in (*rules.CASTS, *_kernels()) if rules.of(name).most_dimensions < rank)
        _highest_rank = rank
        return True


def _noticing_the_result(proceed: Callable[..., Any], /, *args: Any) -> Any:
    return notice(proceed(*args))


def _kernels() -> list[str]:
    names = dispatcher.names_with_a_kernel("aten", "PrivateUse1")
    # The sdpa patch takes any rank itself, and before torch 2.9 a guard would put torch's unfused formula in its place.
    left_alone = (*_WITHOUT_A_LAUNCH, "scaled_dot_product_attention")
    return [name for name in names if not name.startswith(left_alone) and not dispatcher.is_view(name)]


def _guard(names: Iterable[str]) -> None:
    assert _edits is not None
    for name in names:
        if name not in _guarded and (operator := dispatcher.find(name)):
            _guarded.add(name)
            own = rules.of(name)
            plain = frozenset({*_EVERYDAY, *_SMALL_INTEGERS}) - own.refused - fallbacks.wrong_result_dtypes(own)
            handler = functools.partial(_check, operator, own, plain)
            # The card's rules say nothing about a kernel that another package has put in place of CANN's.
            with contextlib.suppress(registry.OccupiedError):
                registry.wrap_kernel(_edits, operator, handler, _is_guarded_above_autograd(operator))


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
                notice(value)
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
