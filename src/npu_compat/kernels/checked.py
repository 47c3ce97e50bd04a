"""A fused route that proves itself on the card: its first real call is compared with the code that it replaces."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.core import routes
from npu_compat.torch_internals import capture, modes

# The norm of the difference, as a share of the expected norm. Plain code rounds after each operator and a fused one
# rounds once, so the 16-bit limits are a few units in the last place. Gradients get twice as much.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# A result of zeros proves nothing, so the check is repeated. Each check waits for the card, so it must end.
_MOST_CHECKS = 4
# No job is likely to use this seed. A norm's gradient vanishes for a cotangent that equals its input.
_SEED = 0x5EED_F05E

_suspensions: list[None] = []


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Every fusion runs its original code, so that one process can compare the two."""
    _suspensions.append(None)
    try:
        yield
    finally:
        _suspensions.pop()


class _MismatchError(Exception):
    pass


class Fusion:
    """Calls `fused(*args)` in place of `original(*args)`, once the two have agreed on the card.

    Both return one tensor, and must have no side effect. `fused` returns None for arguments that it does not take.
    The result is checked once for each dtype of the first argument, and so are the gradients once any are needed.
    `sample(*args)` gives smaller arguments for the check. `name` and `kind` are the entry in the run report.
    """

    def __init__(
        self,
        name: str,
        kind: str,
        fused: Callable[..., Tensor | None],
        original: Callable[..., Tensor],
        sample: Callable[..., Sequence[Any]] | None = None,
    ) -> None:
        self._name, self._kind = name, kind
        self._fused, self.original, self._sample = fused, original, sample
        self._entry = {"kind": kind, "fused": True, "why": None}
        self._checks_left: dict[tuple[torch.dtype, bool], int] = {}
        self.is_off = False

    def __call__(self, *args: Any) -> Tensor:
        if torch.compiler.is_compiling():  # A traced tensor has no values to compare.
            result = None if self.is_off else self._fused(*args)
        else:
            result = None if modes.is_transformed() else self.attempt(*args)
        return self.original(*args) if result is None else result

    def attempt(self, *args: Any) -> Tensor | None:
        """The fused result, or None if the caller must run the original code."""
        if self.is_off or _suspensions:
            return None
        case = (args[0].dtype, torch.is_grad_enabled() and any(map(_requires_grad, args)))
        if self._checks_left.get(case, _MOST_CHECKS) and not self._passes(case, args):
            return None
        try:
            result = self._fused(*args)
        except RuntimeError as error:
            if _is_out_of_memory(error):
                raise
            with modes.unobserved(), torch.no_grad():
                self.original(*args)  # If this raises too, the arguments are at fault and the fusion stays on.
            self._switch_off(f"raised {summary(error)}")
            return None
        if result is None:
            self._record_declined()
        else:
            routes.FUSIONS[self._name] = self._entry
        return result

    def _passes(self, case: tuple[torch.dtype, bool], args: Sequence[Any]) -> bool:
        if capture.is_capturing():  # The check waits for the card, which graph capture forbids.
            return False
        try:
            with modes.unobserved():
                is_conclusive = self._compare(self._sample(*args) if self._sample else args, with_gradients=case[1])
        except _MismatchError as mismatch:
            self._switch_off(str(mismatch))
            return False
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            return False  # The check holds two results at once, and the original code alone may still fit.
        if is_conclusive is None:
            self._record_declined()
            return False
        self._checks_left[case] = 0 if is_conclusive else self._checks_left.get(case, _MOST_CHECKS) - 1
        return True

    def _compare(self, args: Sequence[Any], with_gradients: bool) -> bool | None:
        """Whether the agreement proves anything, or None if the fused route declines. Raises if the two differ."""
        args = [arg.detach().requires_grad_() if with_gradients and _requires_grad(arg) else arg for arg in args]
        leaves = [arg for arg in args if with_gradients and _requires_grad(arg)]
        failure = None
        try:
            if (result := self._fused(*args)) is None:
                return None
            actual = _with_gradients(result, leaves)
        except Exception as error:
            if _is_out_of_memory(error):
                raise
            failure = summary(error)
        expected = _with_gradients(self.original(*args), leaves)
        if failure:
            raise _MismatchError(f"raised {failure}")
        dtypes = [each.dtype for each in (*args, expected[0]) if isinstance(each, Tensor)]
        tolerance = max(_TOLERANCES.get(dtype, _TOLERANCES[torch.float32]) for dtype in dtypes)
        is_conclusive = _agree("result", actual[0], expected[0], tolerance)
        for ours, theirs in zip(actual[1:], expected[1:], strict=True):
            _agree("gradient", ours, theirs, 2 * tolerance)
        return is_conclusive

    def _record_declined(self) -> None:
        record_unfused(self._name, self._kind, "the fused route does not take these shapes, dtypes or tensor types")

    def _switch_off(self, reason: str) -> None:
        self.is_off = True
        routes.FUSIONS[self._name] = {"kind": self._kind, "fused": False, "why": f"the fused route {reason}"}
        why = f"the fused {self._kind} of {self._name} {reason}. It is switched off, and the original code runs."
        routes.fallback("unfused", self._name, why)


def record_unfused(name: str, kind: str, why: str) -> None:
    """Say in the run report why a definition keeps its own code, unless another of its calls was fused."""
    if name not in routes.FUSIONS:
        routes.FUSIONS[name] = {"kind": kind, "fused": False, "why": why}


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_out_of_memory(error: Exception) -> bool:
    return "out of memory" in str(error)  # Up to torch_npu 2.9 it is a plain RuntimeError.


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({first_line})"


def _with_gradients(result: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    if not leaves or not result.requires_grad:
        return [result.detach(), *map(torch.zeros_like, leaves)]
    # A generator of our own leaves the job's random numbers alone. 61 rows repeat, which keeps the host's work small.
    width = result.shape[-1] if result.dim() else 1
    generator = torch.Generator().manual_seed(_SEED)
    rows = torch.randn(61, width, generator=generator, device="cpu", dtype=torch.float32)
    count = result.numel() // max(width, 1)
    cotangent = rows.to(result.device, result.dtype).repeat(count // 61 + 1, 1)[:count].view(result.shape)
    gradients = torch.autograd.grad(result, leaves, cotangent, allow_unused=True, materialize_grads=True)
    return [result.detach(), *gradients]


def _agree(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Raises unless they agree wherever the expected value is finite. Returns whether any such value is not zero."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        ours, theirs = (f"{list(each.shape)} {each.dtype}" for each in (actual, expected))
        raise _MismatchError(f"gave a {what} of {ours}, and the original code {theirs}")
    is_undefined = ~expected.isfinite()
    error = float((actual - expected).masked_fill_(is_undefined, 0).float().norm())
    size = float(expected.masked_fill(is_undefined, 0).float().norm())
    if not error <= tolerance * size:
        raise _MismatchError(f"gave a {what} that is off by {error:.2g}, where the original code's has norm {size:.2g}")
    return size > 0
