"""What a check yields, and what becomes of it."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple


class Measure(NamedTuple):
    what: str
    error: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance  # Not for NaN.

    @property
    def share_of_tolerance(self) -> float:
        if self.tolerance and math.isfinite(self.error):
            return self.error / self.tolerance
        return 0 if self.holds else math.inf


class Figure(NamedTuple):
    """A benchmark's result. Under emulation it has no value."""

    what: str
    value: float | None
    unit: str


class NotApplicable(Exception):
    """The check does not apply here. The message says why."""


class Result(NamedTuple):
    check: str
    card: int | None  # None for a check that all cards do together.
    status: Literal["pass", "fail", "skip"]
    reason: str | None = None
    remedy: str | None = None
    measures: tuple[Measure, ...] = ()
    figures: tuple[Figure, ...] = ()
    notes: tuple[str, ...] = ()
    log: str | None = None  # A traceback, or what a process printed last.

    def as_json(self) -> dict[str, Any]:
        # JSON has no NaN.
        measures = [
            {**each._asdict(), "error": each.error if math.isfinite(each.error) else None} for each in self.measures
        ]
        return {**self._asdict(), "measures": measures, "figures": [figure._asdict() for figure in self.figures]}
