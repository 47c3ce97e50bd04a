"""Finds the nodes of a graph that one fused operator computes. The tests are algebraic, so no near miss can pass."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from npu_compat.attention import host_copies
from npu_compat.fusion.graph import Graph, Node
from npu_compat.fusion.kinds import ENABLED, GATED_MLP, NORM, ROTARY
from npu_compat.kernels import DTYPES, activation, norm, rotary
from npu_compat.torch_internals import modes

_WIDE_DTYPES = (torch.float32, torch.float64)
_TABLE_DTYPES = (*DTYPES, torch.float64)


class Match(NamedTuple):
    """A formula is ``kernel(*operands, *tables, **options)``. The tables first pass through `make_tables`."""

    kind: str
    kernel: Callable[..., torch.Tensor | None]
    operands: tuple[Node, ...]
    options: dict[str, Any]
    of_fixed_width: tuple[Node, ...] = ()
    """The match holds only while these keep their last size."""
    tables: tuple[Node, ...] = ()
    make_tables: Callable[..., tuple[torch.Tensor, torch.Tensor]] | None = None

    def compute(self, *values: torch.Tensor) -> torch.Tensor | None:
        operands, tables = values[: len(self.operands)], values[len(self.operands) :]
        return self.kernel(*operands, *(self.make_tables(*tables) if self.make_tables else tables), **self.options)


def matches_in(
    graph: Graph, results: Iterable[Node], may_narrow: Callable[[Graph, Node], bool] | None = None
) -> dict[Node, Match]:
    """Each formula by its last node. The search runs backwards, so that it takes the largest."""
    live, matches = set(results), {}
    for node in reversed(graph.nodes):
        if node not in live:
            continue
        match = None
        if node.dtype in DTYPES:
            match = next(filter(None, (_MATCHERS[kind](node) for kind in ENABLED)), None)
        elif node.dtype is torch.float64 and ROTARY in ENABLED and may_narrow and may_narrow(graph, node):
            match = _match_rotary(node)
        if match and all(each.is_on_card for each in (*match.operands, *match.tables)):
            matches[node] = match
            live.update(match.operands, match.tables)
        else:
            live.update(node.operands)
    return matches


def _is(value: Any, op: str, arguments: int | None = None) -> bool:
    """With `arguments`, the call must have just so many and no keyword, such as ``alpha`` or ``rounding_mode``."""
    if not (isinstance(value, Node) and value.op == op):
        return False
    return arguments is None or (len(value.args) == arguments and not value.kwargs)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _both_ways(value: Any, op: str) -> Iterator[tuple[Any, Any]]:
    if _is(value, op, 2):
        yield from (value.args, value.args[::-1])


def _uncast(value: Any, *roundings: torch.dtype | None) -> Any:
    """Looks through the casts that lose nothing, and those that round to one of the given dtypes."""
    while _is(value, "cast") and value.args[0].dtype in DTYPES and value.dtype in (*_WIDE_DTYPES, *roundings):
        value = value.args[0]
    return value


def _is_last(dim: Any, node: Node) -> bool:
    if isinstance(dim, tuple | list) and len(dim) == 1:
        dim = dim[0]
    return type(dim) is int and (dim == -1 or (node.shape is not None and dim == len(node.shape) - 1))


def _power(value: Any) -> tuple[Any, float] | None:
    """The base and the exponent."""
    for op, exponent in (("square", 2), ("sqrt", 0.5), ("rsqrt", -0.5), ("reciprocal", -1)):
        if _is(value, op, 1):
            return value.args[0], exponent
    if _is(value, "pow", 2) and _is_number(value.args[1]):
        return value.args[0], value.args[1]
    if _is(value, "mul", 2) and isinstance(value.args[0], Node) and _uncast(value.args[0]) is _uncast(value.args[1]):
        return value.args[0], 2
    return None


def _factors(root: Any, whole: Node | None, *roundings: torch.dtype | None) -> tuple[float, dict[Node, float]]:
    """A product as a number, and an exponent for each other factor. The factor `whole` is not taken apart."""
    number, exponents = 1.0, defaultdict[Node, float](float)
    pending = [(root, 1)]
    while pending:
        value, sign = pending.pop()
        if _is_number(value) and value:
            number *= value**sign
        elif not isinstance(value, Node):
            number = math.nan
        elif value is whole:
            exponents[value] += sign
        elif _is(value, "cast") and _uncast(value, *roundings) is not value:
            pending.append((value.args[0], sign))
        elif _is(value, "mul", 2) or _is(value, "div", 2):
            pending += [(value.args[0], sign), (value.args[1], sign if value.op == "mul" else -sign)]
        elif (power := _power(value)) and power[1] == -1:
            pending.append((power[0], -sign))
        elif power and isinstance(power[0], Node):
            exponents[_uncast(power[0])] += sign * power[1]
        else:
            exponents[value] += sign
    return number, dict(exponents)


def _mean_square_of(value: Any) -> Node | None:
    """The x of ``mean(x ** 2)`` over the last dimension, which may be spelt as a sum divided by the width."""
    number, exponents = _factors(value, None)
    if list(exponents.values()) != [1]:
        return None
    [total] = exponents
    if total.op not in ("mean", "sum") or total.kwargs.get("dtype", torch.float32) != torch.float32:
        return None
    keeps = total.argument(2, "keepdim", total.kwargs.get("keepdims"))
    square = _power(_uncast(total.args[0]))
    if not (keeps is True and _is_last(total.argument(1, "dim"), total) and square and square[1] == 2):
        return None
    x = _uncast(square[0])
    is_mean = x.shape and math.isclose(number * (x.shape[-1] if total.op == "sum" else 1), 1, rel_tol=1e-12)
    return x if is_mean and x.dtype in DTYPES else None


def _match_norm(root: Node) -> Match | None:
    """x * (mean(x ** 2) + eps) ** -0.5, times at most one vector. That vector may be computed, as 1 + weight is."""
    if root.op not in ("mul", "div", "cast"):
        return None
    for variance in (node for node, exponent in _factors(root, None, *DTYPES)[1].items() if exponent == -0.5):
        for mean, eps in _both_ways(variance, "add"):
            if not (_is_number(eps) and eps >= 0 and (x := _mean_square_of(mean))):
                continue
            # Rounding to any other dtype than these is part of the formula, as in simulated quantisation.
            number, exponents = _factors(root, x, x.dtype, root.dtype)
            if number != 1 or exponents.pop(variance, None) != -0.5 or exponents.pop(x, None) != 1:
                continue
            assert x.shape is not None
            is_vector = (node.shape == x.shape[-1:] and node.dtype in DTYPES for node in exponents)
            if list(exponents.values()) in ([], [1]) and all(is_vector):
                operands = (x, *exponents)
                return Match(NORM, norm.normalize, operands, {"eps": float(eps), "dtype": root.dtype}, operands)
    return None


class _Half(NamedTuple):
    """Half of the channels of `whole`: the first or second members of its pairs."""

    whole: Node
    member: int
    interleaved: bool


def _half(node: Any) -> _Half | None:
    if not _is(node, "getitem"):
        return None
    source, index = node.args
    if source.op in ("chunk", "split") and index in (0, 1):
        whole, parts = source.args[0], source.argument(1, "chunks")
        if not whole.shape or whole.shape[-1] % 2 or not _is_last(source.argument(2, "dim"), whole):
            return None
        half = whole.shape[-1] // 2
        is_even = parts == 2 if source.op == "chunk" else parts in (half, [half, half], (half, half))
        return _Half(whole, index, False) if is_even else None
    if source.op == "unbind":
        return _member(source.args[0], source.argument(1, "dim"), index)
    index = index if isinstance(index, tuple) else (index,)
    if not source.shape or not all(each is ... or each == slice(None) for each in index[:-1]):
        return None
    if ... not in index[:-1] and len(index) != len(source.shape):
        return None
    if not isinstance(last := index[-1], slice):
        return _member(source, -1, last)
    if not all(each is None or type(each) is int for each in (last.start, last.stop, last.step)):
        return None
    channels, middle = range(source.shape[-1]), source.shape[-1] // 2
    for interleaved, pair in ((False, (channels[:middle], channels[middle:])), (True, (channels[::2], channels[1::2]))):
        if len(channels) % 2 == 0 and channels[last] in pair:
            return _Half(source, pair.index(channels[last]), interleaved)
    return None


def _member(pairs: Node, dim: Any, index: Any) -> _Half | None:
    """One member of each pair, where `pairs` shows a last dimension as [D / 2, 2] or [2, D / 2]."""
    if pairs.op not in ("view", "reshape", "unflatten") or pairs.shape is None or type(index) is not int:
        return None
    whole, interleaved = pairs.args[0], _is_last(dim, pairs)
    if not whole.shape or whole.shape[-1] == 2 or not (interleaved or dim == -2):
        return None
    if pairs.op == "unflatten" and len(pairs.operands) > 1:  # Its sizes may differ in the next call.
        return None
    split = (whole.shape[-1] / 2, 2) if interleaved else (2, whole.shape[-1] / 2)
    return _Half(whole, index % 2, interleaved) if pairs.shape == (*whole.shape[:-1], *split) else None


def _whole(first: Any, second: Any, interleaved: bool) -> Node | None:
    """The tensor whose pairs these are."""
    one, other = _half(_uncast(first)), _half(_uncast(second))
    is_pair = one and other and one[1:] == (0, interleaved) and other[1:] == (1, interleaved)
    return _uncast(one.whole) if one and other and is_pair and _uncast(one.whole) is _uncast(other.whole) else None


def _joined(node: Any) -> tuple[Any, Any, bool] | None:
    """The two tensors that the node joins along the last dimension, and whether it interleaves them."""
    if not isinstance(node, Node) or not node.shape:
        return None
    joint = node.args[0] if node.op in ("flatten", "view", "view_as", "reshape", "reshape_as") else node
    interleaved = joint is not node
    if not _is(joint, "stack" if interleaved else "cat") or len(parts := joint.argument(0, "tensors")) != 2:
        return None
    if interleaved and not (joint.shape and node.shape == (*joint.shape[:-2], 2 * joint.shape[-2])):
        return None
    if node.shape[-1] == 2:  # The shapes would not tell which dimensions were joined.
        return None
    dim = joint.argument(1, "dim", joint.kwargs.get("axis"))
    return (parts[0], parts[1], interleaved) if _is_last(dim, joint) else None


def _products(value: Any) -> Iterator[tuple[Node, Node]]:
    """Each reading of a product as channels times a table."""
    for channels, table in _both_ways(value, "mul"):
        if isinstance(channels, Node) and isinstance(table, Node) and table.dtype in _TABLE_DTYPES and table.shape:
            yield _uncast(channels), table


def _match_rotary(root: Node) -> Match | None:
    return _match_rotate_half(root) or _match_pairs(root) or _match_complex(root) or _match_matrices(root)


def _kernel_dtype(root: Node) -> torch.dtype | None:
    return torch.float32 if root.dtype is torch.float64 else root.dtype


def _match_rotate_half(root: Node) -> Match | None:
    """x * cos + rotate_half(x) * sin."""
    for straight, crossed in _both_ways(root, "add"):
        for (x, cos), (turned, sin) in itertools.product(_products(straight), _products(crossed)):
            joined = _joined(turned)
            if not (joined and _is(joined[0], "neg", 1) and x.dtype in _TABLE_DTYPES):
                continue
            negated_second, first, interleaved = joined
            if _whole(first, negated_second.args[0], interleaved) is x:
                # A sum has the memory layout of its first term.
                keeps_layout = straight is root.args[0]
                options = {"interleaved": interleaved, "dtype": _kernel_dtype(root), "keeps_layout": keeps_layout}
                return Match(ROTARY, rotary.rotate, (x,), options, (x,), (cos, sin))
    return None


_TABLES_FROM_HALVES = {each: functools.partial(rotary.tables_from_halves, interleaved=each) for each in (False, True)}


def _match_pairs(root: Node) -> Match | None:
    """(a * cos - b * sin, b * cos + a * sin), joined."""
    joined = _joined(root)
    if not (joined and _is(joined[0], "sub", 2)):
        return None
    difference, total, interleaved = joined
    for (a, cos), (b, sin) in itertools.product(*map(_products, difference.args)):
        # The product is symmetric in the channels and the tables, and the tables are the smaller.
        if not (a.dtype in _TABLE_DTYPES and b.dtype == a.dtype and a.shape == b.shape == difference.shape):
            continue
        if any((b, cos) in _products(one) and (a, sin) in _products(other) for one, other in _both_ways(total, "add")):
            whole = _whole(a, b, interleaved)
            kernel, operands = (rotary.rotate, (whole,)) if whole else (rotary.rotate_members, (a, b))
            options = {"interleaved": interleaved, "dtype": _kernel_dtype(root), "keeps_layout": False}
            return Match(ROTARY, kernel, operands, options, operands, (cos, sin), _TABLES_FROM_HALVES[interleaved])
    return None


def _match_complex(root: Node) -> Match | None:
    """view_as_real(view_as_complex(pairs) * turns), as in Llama's reference code and in Wan."""
    if not _is(root, "view_as_real", 1):
        return None
    for numbers, turns in _both_ways(root.args[0], "mul"):
        if not (_is(numbers, "view_as_complex", 1) and isinstance(turns, Node) and turns.shape):
            continue
        pairs = numbers.args[0]
        if turns.dtype and turns.dtype.is_complex and pairs.shape == root.shape:
            options = {"dtype": _kernel_dtype(root)}
            return Match(ROTARY, rotary.rotate_pairs, (pairs,), options, (), (turns,), rotary.tables_from_complex)
    return None


def _column(node: Any, index: int) -> Node | None:
    """The tensor t, if the node is ``t[..., index]``."""
    return node.args[0] if _is(node, "getitem", 2) and node.args[1] == (..., index) and node.args[0].shape else None


def _match_matrices(root: Node) -> Match | None:
    """m[..., 0] * pairs[..., 0] + m[..., 1] * pairs[..., 1], as in FLUX: m is [..., 2, 2] and pairs [..., 1, 2]."""
    for first, second in _both_ways(root, "add"):
        for one, other in itertools.product(_both_ways(first, "mul"), _both_ways(second, "mul")):
            matrices, pairs = (_column(each, 0) for each in one)
            if not (matrices and pairs and [matrices, pairs] == [_column(each, 1) for each in other]):
                continue
            assert matrices.shape and pairs.shape
            has_shapes = len(matrices.shape) > 2 and matrices.shape[-2:] == (2, 2) and pairs.shape[-2:] == (1, 2)
            if has_shapes and len(pairs.shape) > 2 and {matrices.dtype, pairs.dtype} <= set(_TABLE_DTYPES):
                options = {"dtype": _kernel_dtype(root)}
                return Match(ROTARY, rotary.multiply_pairs, (pairs,), options, (), (matrices,), _shared_tables)
    return None


def _shared_tables(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Every block is handed the same matrices, so one forward pass makes their tables once."""
    if matrices.requires_grad or matrices.is_neg() or not modes.can_read_values(matrices):
        return rotary.tables_from_matrices(matrices)
    return host_copies.once(matrices, rotary.tables_from_matrices)


def activation_of(value: Any) -> tuple[activation.Activation, Node] | None:
    """Which activation the node is, and of what."""
    if _is(value, "silu") and value.args:
        return "silu", value.args[0]
    if _is(value, "gelu") and len(value.args) == 1 and value.kwargs.get("approximate", "none") in ("none", "tanh"):
        return "gelu_tanh" if value.kwargs.get("approximate") == "tanh" else "gelu", value.args[0]
    for x, sigmoid in _both_ways(value, "mul"):
        if _is(sigmoid, "sigmoid", 1) and sigmoid.args[0] is x:
            return "silu", x
    return None


def gated_product(root: Any) -> tuple[activation.Activation, Node, Node] | None:
    """The three parts of activation(gate) * up."""
    for activated, up in _both_ways(root, "mul"):
        found = activation_of(activated)
        if found and isinstance(up, Node):
            return *found, up
    return None


def _match_gated(root: Node) -> Match | None:
    found = gated_product(root)
    if not found:
        return None
    name, gate, up = found
    if not (gate.dtype == up.dtype == root.dtype and gate.shape == up.shape):
        return None
    first, second = _half(gate), _half(up)
    if first and (first, second) == ((first.whole, 0, False), (first.whole, 1, False)):
        return Match(GATED_MLP, activation.activate, (first.whole,), {"activation": name}, (first.whole,))
    return Match(GATED_MLP, activation.activate, (gate, up), {"activation": name})


_MATCHERS = {NORM: _match_norm, ROTARY: _match_rotary, GATED_MLP: _match_gated}
