"""The two ways in which work on a checkpoint ends early."""

from __future__ import annotations

from typing import NamedTuple


class Problem(NamedTuple):
    file: str | None
    tensor: str | None
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in self if part)


class Refused(ValueError):
    """The work cannot be done as asked, which says nothing against the checkpoint."""


class Damaged(ValueError):
    """The checkpoint is not whole."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        more = len(self.problems) - 1
        return f"{self.problems[0]}" + (f" (and {more} more)" if more else "")
