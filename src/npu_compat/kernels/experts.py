"""The grouped matmul: each expert's rows times its weight in one launch, with gradients of every order."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from npu_compat.kernels.checked import Fusion
from npu_compat.kernels.precision import without_autocast
from npu_compat.torch_internals import backward, capture, modes, trial

# From op-plugin's manual for npu_grouped_matmul.
MAX_GROUPS, MAX_LISTED_WEIGHTS, INNER_LIMIT = 1024, 128, 65536
GROUPS_OF_ROWS, GROUPS_OF_K = 0, 2  # The operator's group_type.


def grouped_matmul(x: Tensor, weights: Sequence[Tensor], groups: Tensor, group_type: int, are_counts: bool) -> Tensor:
    """One product, without a gradient. `groups` holds the size of each group, or else where each ends.

    With groups of rows, x is [M, K] and the weights are one [E, K, N] or E of [K, N]. Rows after the last group are
    left unwritten. With groups of K, x is [M, K], the one weight is [K, N], and the result is [E, M, N].
    """
    out = _launch(x, weights, groups, group_type, are_counts)
    return zero_empty_groups(out, groups, are_counts) if group_type == GROUPS_OF_K else out


def _launch(x: Tensor, weights: Sequence[Tensor], groups: Tensor, group_type: int, are_counts: bool) -> Tensor:
    if not x.numel():  # CANN is reported to refuse a backward pass without tokens.
        leading = (len(groups),) if group_type == GROUPS_OF_K else ()
        return x.new_zeros(*leading, len(x), weights[0].shape[-1])
    if group_type == GROUPS_OF_K:  # The operator demands a transposed x here, and an untransposed x otherwise.
        x, weights = _row_major(x.t()).t(), [_row_major(weights[0])]
    else:
        x = _row_major(x)
    # The operator takes no single count, but a single count is also an end.
    list_type = int(are_counts and len(groups) > 1)
    options = {"group_list": groups, "group_list_type": list_type, "group_type": group_type, "split_item": 2}
    return torch.ops.npu.npu_grouped_matmul([x], list(weights), **options)[0]


def _row_major(matrix: Tensor) -> Tensor:
    """CANN finds the layout from the strides, which `contiguous` leaves arbitrary for a size of 1."""
    return matrix.contiguous().view(-1).view(matrix.shape) if 1 in matrix.shape else matrix.contiguous()


def zero_empty_groups(products: Tensor, groups: Tensor, are_counts: bool) -> Tensor:
    """Only newer releases of CANN are known to write the product of an empty group of K."""
    is_empty = groups == (0 if are_counts else torch.cat([groups.new_zeros(1), groups[:-1]]))
    return products.masked_fill_(is_empty[:, None, None], 0)


def plain_grouped_matmul(x: Tensor, weights: Sequence[Tensor], ends: Tensor, group_type: int) -> Tensor:
    """What the operator computes, one group at a time. What it may leave unwritten is NaN, which a check skips."""
    groups = [slice(start, end) for start, end in itertools.pairwise([0, *ends.tolist()])]
    with without_autocast(x):
        if group_type == GROUPS_OF_K:
            unwritten = x.new_zeros(len(x), weights[0].shape[1]) + torch.nan
            return torch.stack([x[:, k] @ weights[0][k] if k.start < k.stop else unwritten for k in groups])
        each_weight = weights[0] if weights[0].dim() == 3 else weights
        products = [x[rows] @ weight for rows, weight in zip(groups, each_weight, strict=True)]
        unused = x.new_zeros(len(x) - groups[-1].stop, weights[0].shape[-1]) + torch.nan
        return torch.cat([*products, unused])


class CheckedBackward:
    """A backward operator that is compared with its formula on the job's own gradients, at their full size.

    These operators are reported to give NaN in real jobs (https://github.com/modelscope/ms-swift/issues/8207), which a
    check of a few tokens may miss. The first argument has a row for each token or copy. The check is repeated for each
    width, and whenever the rows have more than doubled. After one mismatch the formula runs for good.
    """

    def __init__(self, name: str, operator: Callable[..., Any], formula: Callable[..., Any]) -> None:
        self._name, self._operator, self._formula = name, operator, formula
        self._checks: dict[tuple[int, ...], tuple[int, Fusion]] = {}
        self._is_off = False

    def __call__(self, rows: Tensor, *others: Tensor) -> Any:
        if self._is_off:
            return self._formula(rows, *others)
        # A trial's backward pass is not the job's own, so it must not use the check up.
        if torch.compiler.is_compiling() or trial.is_running() or capture.is_capturing():
            return self._operator(rows, *others)
        if backward.is_batched(rows) or backward.is_batched(others[-1]):
            return self._formula(rows, *others)
        widths = (rows.shape[-1], *others[-1].shape[1:])
        checked_rows, fusion = self._checks.get(widths, (0, None))
        if fusion is None or len(rows) > 2 * checked_rows:
            fusion = Fusion(self._name, "experts", self._operator, self._formula)
            self._checks[widths] = len(rows), fusion
        result = fusion(rows, *others)
        self._is_off = fusion.is_off
        return result


_gradient_of_rows = CheckedBackward(
    "the gradient of the experts' rows",
    lambda grad, counts, *weights: _launch(grad, weights, counts, GROUPS_OF_ROWS, True),
    lambda grad, counts, *weights: plain_grouped_matmul(grad, weights, counts.cumsum(0), GROUPS_OF_ROWS),
)
_gradient_of_weights = CheckedBackward(
    "the gradient of the experts' weights",
    lambda left, counts, right: _launch(left.t(), [right], counts, GROUPS_OF_K, True),
    lambda left, counts, right: plain_grouped_matmul(left.t(), [right], counts.cumsum(0), GROUPS_OF_K),
)


class HostCounts:
    """The number of rows of each expert. The copy to the host starts in forward, and backward reads it."""

    # Buffers and events are reused, never freed. Freeing either goes through torch_npu's task queue, so after a failed
    # launch the buffer's destructor would abort the process, and the event's would swallow the error.
    _spare: ClassVar[dict[tuple[int, ...], list[tuple[Tensor, Any]]]] = {}

    def __init__(self, counts: Tensor) -> None:
        npu = torch.get_device_module(counts.device)
        stream = npu.current_stream(counts.device)
        spare = self._spare.setdefault((stream.device_index, stream.stream_id, len(counts)), [])
        with modes.without_dispatch_modes():
            try:
                self._copy, self._copied = spare.pop()
            except IndexError:
                self._copy = torch.empty(len(counts), dtype=counts.dtype, device="cpu", pin_memory=True)
                self._copied = npu.Event()
            weakref.finalize(self, spare.append, (self._copy, self._copied))
            self._copy.copy_(counts, non_blocking=True)
        self._copied.record(stream)

    def read(self) -> list[int]:
        # The copy has usually ended long before. Waiting for it all the same would drain torch_npu's task queue.
        if not self._copied.query():
            self._copied.synchronize()
        return self._copy.tolist()


def grouped_linear(
    rows: Tensor,
    counts: Tensor,
    weights: Tensor | Sequence[Tensor],
    is_unused: Tensor | None = None,
    host_counts: HostCounts | None = None,
) -> Tensor:
    """Rows [M, in], sorted by expert, each times its expert's weight. `counts` holds an int64 for each expert.

    The weights are one [E, in, out], or E of nn.Linear's [out, in]. If the counts leave rows over, `is_unused` [M, 1]
    marks them, and they give zeros. An idle expert's gradient is zeros, or None for listed weights with `host_counts`.
    """
    listed = [weights] if isinstance(weights, Tensor) else weights
    return _call(_GroupedLinear, rows, counts, is_unused, host_counts, False, None, *listed)


def needs_stacking(weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Whether the operator cannot read these separate weights where they are, so that they are copied into one."""
    return dtype == torch.float32 or weights[0].dtype != dtype or not 1 < len(weights) <= MAX_LISTED_WEIGHTS


def _call(function: Any, *args: Any) -> Tensor:
    """Saves the host the cost of `apply` where no graph is recorded."""
    return function.apply(*args) if torch.is_grad_enabled() else function.compute(*args)


def _operands(weights: Sequence[Tensor], dtype: torch.dtype, for_gradient: bool) -> Sequence[Tensor]:
    """The weights as the operator takes them, [in, out], or [out, in] for the gradient of the rows."""
    is_linear = weights[0].dim() == 2
    if is_linear and needs_stacking(weights, dtype):
        weights = [torch.stack(list(weights))]
    if weights[0].dtype != dtype:
        weights = [weights[0].to(dtype)]
    return weights if is_linear == for_gradient else [weight.transpose(-2, -1) for weight in weights]


class _GroupedLinear(torch.autograd.Function):
    """torch_npu has no gradient for the grouped matmul. A stacked copy of the weights is not kept for backward.

    A cast copy is kept, as autocast keeps its own, so that a program may update the weights before backward.
    A backward pass hands that copy on as `cast`, since a second derivative must still reach the weights themselves.
    With `for_gradient`, the weights are transposed. This function and `_GroupedOuter` are each other's gradients.
    """

    @staticmethod
    def compute(*inputs: Any) -> Tensor:
        rows, counts, is_unused, _, for_gradient, cast, *weights = inputs
        operands = _operands(cast or weights, rows.dtype, for_gradient)
        if for_gradient:
            out = _gradient_of_rows(rows, counts, *operands)
        else:
            out = _launch(rows, operands, counts, GROUPS_OF_ROWS, True)
        return out if is_unused is None else out.masked_fill(is_unused, 0)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        rows, counts, is_unused, ctx.host_counts, ctx.for_gradient, cast, *weights = inputs
        ctx.uncast_weights = None
        if weights[0].dtype != rows.dtype:
            ctx.uncast_weights, weights = weights, cast or list(_operands(weights, rows.dtype, for_gradient=False))
        ctx.save_for_backward(rows, counts, is_unused, *weights)
        return _GroupedLinear.compute(*inputs[:5], None, *weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, counts, is_unused, *saved = backward.saved_tensors(ctx)
        weights = ctx.uncast_weights or saved
        of_rows, grad = None, grad.contiguous()
        if ctx.needs_input_grad[0]:
            options = (ctx.host_counts, not ctx.for_gradient, saved if ctx.uncast_weights else None)
            of_rows = _call(_GroupedLinear, grad, counts, is_unused, *options, *weights)
        if not any(ctx.needs_input_grad[6:]):
            return of_rows, *[None] * (5 + len(weights))
        # A gradient in its parameter's own layout is kept as it is, and any other is copied.
        is_output_major = weights[0].dim() == 2 or weights[0].stride(-2) == 1
        left, right = (grad, rows) if is_output_major != ctx.for_gradient else (rows, grad)
        stacked = _call(_GroupedOuter, left, right, counts, is_unused, ctx.host_counts is None).to(weights[0].dtype)
        if weights[0].dim() == 3:
            of_weights: list[Tensor | None] = [stacked.transpose(1, 2) if is_output_major else stacked]
        elif ctx.host_counts is None:
            of_weights = list(stacked.unbind())
        else:
            of_weights = [each if count else None for each, count in zip(stacked, ctx.host_counts.read(), strict=True)]
        return of_rows, *[None] * 5, *of_weights


class _GroupedOuter(torch.autograd.Function):
    """[E, L, R]: for each expert, its rows of `left` [M, L], transposed, times its rows of `right` [M, R]."""

    @staticmethod
    def compute(left: Tensor, right: Tensor, counts: Tensor, _: Tensor | None, zeroes_idle: bool) -> Tensor:
        products = _gradient_of_weights(left, counts, right)
        return zero_empty_groups(products, counts, True) if zeroes_idle else products

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[:4])
        return _GroupedOuter.compute(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right, counts, is_unused = backward.saved_tensors(ctx)
        of_left = _call(_GroupedLinear, right, counts, is_unused, None, True, None, grad)
        of_right = _call(_GroupedLinear, left, counts, is_unused, None, False, None, grad)
        return of_left, of_right, None, None, None
