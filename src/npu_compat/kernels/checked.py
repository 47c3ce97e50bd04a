"""A fused route that proves itself on the card: its first real call is compared with the code that it replaces."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from npu_compat.core import routes
from npu_compat.torch_internals import compiler, modes, trial

# The norm of the difference, as a share of the expected norm. Plain code rounds after each operator and a fused one
# rounds once, so the 16-bit limits are a few units in the last place. Gradients get twice as much.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# A result of zeros proves nothing, so the check is repeated. Each check waits for the card, so it must end.
MOST_CHECKS = 4
_MOST_DECLINED_SHAPES = 1024
# No job is likely to use this seed. A norm's gradient vanishes for a cotangent that equals its input.
_SEED = 0x5EED_F05E
DECLINED = "the fused route does not take these shapes, dtypes or tensor types"

# The threads in which nothing is fused at the moment. None stands for all of them.
SUSPENSIONS: list[int | None] = []


@contextlib.contextmanager
def suspended(thread: int | None = None) -> Iterator[None]:
    """Makes every fusion run its original code, so that one process can compare the two."""
    SUSPENSIONS.append(thread)
    try:
        yield
    finally:
        SUSPENSIONS.remove(thread)


def is_suspended() -> bool:
    return None in SUSPENSIONS or threading.get_ident() in SUSPENSIONS


@contextlib.contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """A trial on the card that leaves no mark on the job: not on checkpointing, autocast's cache or the run report."""
    has_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with modes.unobserved(), routes.muted(), suspended(threading.get_ident()), trial.on(device):
            yield
    finally:
        torch.set_autocast_cache_enabled(has_cache)


class Verdict(NamedTuple):
    outcome: Literal["agrees", "inconclusive", "declined", "wrong"]
    why: str = ""
    """For a wrong route, the end of a sentence that starts with its name."""


def compare(
    fused: Callable[..., Any],
    original: Callable[..., Any],
    args: Sequence[Any],
    own: Callable[[], Any] | None = None,
    inner_dtypes: Iterable[Any] = (),
) -> Verdict:
    """Compares the results of two routes, and their gradients if any are needed. Call it inside `aside`.

    If `original` was derived from the user's code, `own` runs that code itself, and decides what the result must be.
    `inner_dtypes` are those to which the routes round on the way.
    """
    with_gradients = torch.is_grad_enabled()
    args = [arg.detach().requires_grad_() if with_gradients and _requires_grad(arg) else arg for arg in args]
    leaves = [arg for arg in args if with_gradients and _requires_grad(arg)]
    try:
        with trial.on(_device_of(args)):
            result = fused(*args)
            if result is None:
                return Verdict("declined")
            actual, actual_gradients = _with_gradients(result, leaves)
            del result
    except trial.RefusedError as refusal:
        if refusal.is_temporary:
            raise
        _with_gradients(original(*args), leaves)  # If this raises too, the arguments are at fault.
        return Verdict("wrong", f"raised {refusal}")
    expected, expected_gradients = _with_gradients(original(*args), leaves)
    if own is not None:
        with torch.no_grad():
            expected = own()
    (actual, actual_form), (expected, expected_form) = compiler.tree_flatten(actual), compiler.tree_flatten(expected)
    if actual_form != expected_form:
        return Verdict("wrong", "gave other results than the original code")
    tensors = [each for each in (*args, *expected) if isinstance(each, Tensor)]
    dtypes = {torch.float32, *inner_dtypes, *(each.dtype for each in tensors)}
    # With HF32 on, a matrix product rounds its float32 operands to about the precision of float16.
    if not all(each.is_cpu for each in tensors) and torch.npu.matmul.allow_hf32:  # type: ignore[attr-defined]
        dtypes.add(torch.float16)
    tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in dtypes)
    pairs = [("result", ours, theirs, tolerance) for ours, theirs in zip(actual, expected, strict=True)]
    pairs += [("gradient", *both, 2 * tolerance) for both in zip(actual_gradients, expected_gradients, strict=True)]
    for what, ours, theirs, limit in pairs:
        if difference := _difference(ours, theirs, limit):
            return Verdict("wrong", f"gave a {what} {difference}")
    is_conclusive = any(isinstance(each, Tensor) and _size(each, each) > 0 for each in expected)
    return Verdict("agrees" if is_conclusive else "inconclusive")


class Fusion:
    """Calls `fused(*args)` in place of `original(*args)`, once the two have agreed on the card.

    Both return a tensor or a tuple of them, and must have no side effect. `fused` returns None for arguments that it
    does not take. The result is checked once for each dtype of the first argument, and so are the gradients once any
    are needed. After that, an error of the fused route propagates like any other error of the card.
    `sample(*args)` gives smaller arguments for the check. `name` and `kind` are the entry in the run report.
    """

    def __init__(
        self,
        name: str,
        kind: str,
        fused: Callable[..., Any],
        original: Callable[..., Any],
        sample: Callable[..., Sequence[Any]] | None = None,
    ) -> None:
        self._name, self._kind = name, kind
        self._fused, self.original, self._sample = fused, original, sample
        self._entry = fused_entry(kind)
        self._checks_left: dict[tuple[torch.dtype, bool], int] = {}
        self._declined: set[tuple[Any, ...]] = set()
        self.is_off = False

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():  # A traced tensor has no values to compare.
            result = None if self.is_off else self._fused(*args)
        else:
            result = None if modes.is_transformed() else self.attempt(*args)
        return self.original(*args) if result is None else result

    def attempt(self, *args: Any) -> Any:
        """The fused result, or None if the caller must run the original code."""
        if self.is_off or (SUSPENSIONS and is_suspended()):
            return None
        case = (args[0].dtype, torch.is_grad_enabled() and any(map(_requires_grad, args)))
        if self._checks_left.get(case, MOST_CHECKS) and not self._passes(case, args):
            return None
        result = self._fused(*args)
        if result is None:
            record_unfused(self._name, self._kind, DECLINED)
        else:
            routes.FUSIONS[self._name] = self._entry
        return result

    def _passes(self, case: tuple[torch.dtype, bool], args: Sequence[Any]) -> bool:
        # A check waits for the card, so arguments that were declined are not tried at each call.
        signature = (case, torch.is_autocast_enabled("npu"), *map(_signature, args))
        if signature in self._declined:
            return False
        try:
            with aside(_device_of(args)):
                verdict = compare(self._fused, self.original, self._sample(*args) if self._sample else args)
        except trial.RefusedError:  # Memory is short, a graph is being captured, or the original code will raise.
            return False
        if verdict.outcome == "wrong":
            self.is_off = True
            announce_wrong(self._name, self._kind, verdict.why)
        elif verdict.outcome == "declined":
            if len(self._declined) >= _MOST_DECLINED_SHAPES:
                self._declined.clear()
            self._declined.add(signature)
            record_unfused(self._name, self._kind, DECLINED)
        else:
            self._checks_left[case] = 0 if verdict.outcome == "agrees" else self._checks_left.get(case, MOST_CHECKS) - 1
            return True
        return False


def fused_entry(kind: str) -> dict[str, Any]:
    return {"kind": kind, "fused": True, "why": None}


def record_unfused(name: str, kind: str, why: str) -> None:
    """Say in the run report why a definition keeps its own code, unless another of its calls was fused."""
    if name not in routes.FUSIONS:
        routes.FUSIONS[name] = {"kind": kind, "fused": False, "why": why}


def announce_wrong(name: str, kind: str, reason: str) -> None:
    routes.FUSIONS[name] = {"kind": kind, "fused": False, "why": f"the fused route {reason}"}
    why = f"the fused {kind} of {name} {reason}. It is switched off, and the original code runs."
    routes.fallback("unfused", name, why)


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _device_of(args: Sequence[Any]) -> torch.device:
    return next((arg.device for arg in args if isinstance(arg, Tensor) and not arg.is_cpu), torch.device("cpu"))


def _signature(value: object) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.device, None if value.is_nested else value.shape
    return type(value), value if isinstance(value, int | float | str) else id(value)


def _with_gradients(result: Any, leaves: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
    """The result without its graph, and each leaf's gradient for a fixed random cotangent."""
    values, form = compiler.tree_flatten(result)
    outputs = [each for each in values if _requires_grad(each)] if leaves else []
    if outputs:
        cotangents = [_cotangent(each, _SEED + index) for index, each in enumerate(outputs)]
        gradients = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True, materialize_grads=True)
    else:
        gradients = tuple(map(torch.zeros_like, leaves))
    values = [each.detach() if isinstance(each, Tensor) else each for each in values]
    return compiler.tree_unflatten(values, form), gradients


def _cotangent(result: Tensor, seed: int) -> Tensor:
    # A generator of our own leaves the job's random numbers alone. 61 rows repeat, which keeps the host's work small.
    width = result.shape[-1] if result.dim() else 1
    generator = torch.Generator(device="cpu").manual_seed(seed)
    rows = torch.randn(61, width, generator=generator, device="cpu", dtype=torch.float32)
    count = result.numel() // max(width, 1)
    return rows.to(result.device, result.dtype).repeat(count // 61 + 1, 1)[:count].view(result.shape)


def _difference(actual: Any, expected: Any, tolerance: float) -> str | None:
    """How the two differ wherever the expected value is finite, or None if they agree."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        is_same = type(actual) is type(expected) and actual == expected
        return None if is_same else "that differs from the original code's"
    if (actual.shape, actual.dtype, actual.device) != (expected.shape, expected.dtype, expected.device):
        ours, theirs = (f"{list(each.shape)} {each.dtype} on {each.device}" for each in (actual, expected))
        return f"of {ours}, and the original code {theirs}"
    error, size = _size(_as_floats(actual) - _as_floats(expected), expected), _size(expected, expected)
    if error <= tolerance * size:
        return None
    return f"that is off by {error:.2g}, where the original code's has norm {size:.2g}"


def _as_floats(values: Tensor) -> Tensor:
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj()).float()
    return values if values.dtype in _TOLERANCES else values.float()


def _size(values: Tensor, expected: Tensor) -> float:
    """The norm of the values at the places where `expected` is finite."""
    return float(_as_floats(values).masked_fill(~_as_floats(expected).isfinite(), 0).float().norm())
