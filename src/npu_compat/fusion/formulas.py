"""Finds the nodes of a graph that one fused operator computes. The tests are algebraic, so no near miss can pass."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from npu_compat.fusion.definition import GATED_MLP, NORM, ROTARY
from npu_compat.fusion.graph import Node
from npu_compat.kernels import DTYPES, activation, norm, rotary


class Match(NamedTuple):
    kernel: Callable[..., torch.Tensor | None]
    operands: tuple[Node, ...]
    """What the kernel is called with. The match holds only while those with a known shape keep their width."""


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
    while _is(value, "cast") and value.args[0].dtype in DTYPES and value.dtype in (torch.float32, *roundings):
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


def match_norm(root: Node) -> Match | None:
    """x * (mean(x ** 2) + eps) ** -0.5, times at most one vector. That vector may be computed, as 1 + weight is."""
    if root.dtype not in DTYPES or root.op not in ("mul", "div", "cast"):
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
                return Match(functools.partial(norm.fused_rms_norm, eps=float(eps), dtype=root.dtype), (x, *exponents))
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
        whole, parts = source.args[0], source.args[1] if source.args[1:] else source.kwargs.get("chunks")
        width = whole.shape[-1] if whole.shape else None
        if source.op == "chunk":
            is_even = parts == 2 and (width is None or width % 2 == 0)
        else:
            is_even = width is not None and parts in (width / 2, [width / 2] * 2, (width / 2,) * 2)
        return _Half(whole, index, False) if is_even and _is_last(source.argument(2, "dim"), whole) else None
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
    if not whole.shape or not (interleaved or dim == -2):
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
    dim = joint.argument(1, "dim", joint.kwargs.get("axis"))
    return (parts[0], parts[1], interleaved) if _is_last(dim, joint) else None


def _products(value: Any) -> Iterator[tuple[Node, Node]]:
    """Each reading of a product as channels times a table."""
    for channels, table in _both_ways(value, "mul"):
        if isinstance(channels, Node) and isinstance(table, Node) and table.dtype in DTYPES:
            yield _uncast(channels), table


def _contiguous(kernel: Callable[..., Any], *operands: torch.Tensor, **options: Any) -> torch.Tensor | None:
    """For code whose result has the layout of a ``cat``, since it may go on to call ``view``."""
    return None if (result := kernel(*operands, **options)) is None else result.contiguous()


def match_rotary(root: Node) -> Match | None:
    return (_match_rotate_half(root) or _match_pairs(root)) if root.dtype in DTYPES else None


def _match_rotate_half(root: Node) -> Match | None:
    """x * cos + rotate_half(x) * sin."""
    for straight, crossed in _both_ways(root, "add"):
        for (x, cos), (turned, sin) in itertools.product(_products(straight), _products(crossed)):
            if not ((joined := _joined(turned)) and _is(joined[0], "neg") and x.dtype in DTYPES):
                continue
            if _whole(joined[1], joined[0].args[0], joined[2]) is x:
                # A sum has the memory layout of its first term.
                kernel = functools.partial(rotary.fused_rotary, interleaved=joined[2], dtype=root.dtype)  # type: ignore[arg-type]
                is_first = straight is root.args[0]
                return Match(kernel if is_first else functools.partial(_contiguous, kernel), (x, cos, sin))
    return None


def _match_pairs(root: Node) -> Match | None:
    """(a * cos - b * sin, b * cos + a * sin), joined."""
    if not ((joined := _joined(root)) and _is(joined[0], "sub", 2)):
        return None
    (left, right), interleaved = joined[0].args, joined[2]
    for (a, cos), (b, sin) in itertools.product(_products(left), _products(right)):
        # The product is symmetric in the channels and the tables, and the tables are the smaller.
        if not (a.dtype in DTYPES and a.shape == b.shape == joined[0].shape):
            continue
        terms = _both_ways(joined[1], "add")
        if any((b, cos) in _products(one) and (a, sin) in _products(other) for one, other in terms):
            whole = _whole(a, b, interleaved)
            kernel = rotary.fused_rotary_of_half_tables if whole else rotary.fused_rotary_of_pairs
            call = functools.partial(_contiguous, kernel, interleaved=interleaved, dtype=root.dtype)
            return Match(call, (whole, cos, sin) if whole else (a, b, cos, sin))
    return None


def activation_of(value: Any) -> tuple[activation.Activation, Node] | None:
    """Which activation the node is, and of what."""
    if _is(value, "silu") and value.args:
        return "silu", value.args[0]
    if _is(value, "gelu") and value.args:
        return "gelu_tanh" if value.kwargs.get("approximate") == "tanh" else "gelu", value.args[0]
    for x, sigmoid in _both_ways(value, "mul"):
        if _is(sigmoid, "sigmoid", 1) and sigmoid.args[0] is x:
            return "silu", x
    return None


def match_gated(root: Node) -> Match | None:
    """activation(gate) * up."""
    for activated, up in _both_ways(root, "mul"):
        if (found := activation_of(activated)) and isinstance(up, Node):
            name, gate = found
            halves = _half(gate), _half(up)
            is_packed = halves[0] is not None and halves == ((halves[0].whole, 0, False), (halves[0].whole, 1, False))
            operands = (halves[0].whole,) if halves[0] and is_packed else (gate, up)
            return Match(functools.partial(activation.gated, activation=name), operands)
    return None


MATCHERS: dict[str, Callable[[Node], Match | None]] = {NORM: match_norm, ROTARY: match_rotary, GATED_MLP: match_gated}
