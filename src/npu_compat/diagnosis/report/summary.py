"""Ends a job with a few lines on its slower routes.

Each route has had its notice, but a notice is a warning, and many scripts ignore all warnings or send them to a file.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import warnings
from typing import Any

from npu_compat.core import routes
from npu_compat.core.edits import Edits

# The kind "changed" costs nothing, so it is left out.
_HEADINGS = {
    "wrong": "may have given a wrong result",
    "cpu": "ran on the CPU",
    "unfused": "stayed unfused",
    "eager": "was not compiled",
    "costly": "took more time or memory",
    "precision": "had another precision",
}
_MOST_NAMES = 4


def _is_silenced(why: str) -> bool:
    """Whether the user hid this notice on purpose, with a filter that names npu_compat or its warning class."""
    for action, message, category, _, _ in warnings.filters:
        pattern: Any = message
        names_us = category is routes.FallbackWarning or "npu_compat" in getattr(pattern, "pattern", "")
        if names_us and (pattern is None or pattern.match(f"npu_compat: {why}")):
            return action == "ignore"
    return False


def lines_for(fallbacks: list[dict[str, Any]]) -> list[str]:
    lines = []
    for kind, heading in _HEADINGS.items():
        entries = sorted((entry for entry in fallbacks if entry["kind"] == kind), key=lambda entry: -entry["count"])
        if not entries:
            continue
        names = ", ".join(f"{entry['what']} x {entry['count']}" for entry in entries[:_MOST_NAMES])
        if len(entries) > _MOST_NAMES:
            names += f" and {len(entries) - _MOST_NAMES} more"
        place = entries[0]["places"][0]
        lines.append(f"  {heading}: {names} ({place['file']}:{place['line']})")
    return lines


class _Summary:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._announced: set[str] = set()

    def remember(self, why: str) -> None:
        if self._pid != os.getpid():
            self._enter_forked_child()
        if not _is_silenced(why):
            self._announced.add(why)

    def _enter_forked_child(self) -> None:
        """The parent speaks for the routes so far. A child of multiprocessing runs its finalizers, but not atexit."""
        self._pid, self._announced = os.getpid(), set()
        if "multiprocessing.util" in sys.modules:
            sys.modules["multiprocessing.util"].Finalize(None, self.print, exitpriority=0)

    def print(self) -> None:
        announced, self._announced = self._announced, set()
        if self._pid != os.getpid():
            return
        fallbacks = routes.snapshot()["fallbacks"]
        lines = lines_for([each for each in fallbacks if each["why"] in announced and not _is_silenced(each["why"])])
        if lines:
            who = f"rank {os.environ['RANK']}" if os.environ.get("RANK", "").isdecimal() else "this process"
            heading = f"npu_compat: slower routes of {who} (`npu-compat run --report FILE` has the reasons):"
            with contextlib.suppress(OSError, ValueError, AttributeError):  # The job may have closed its stderr.
                sys.stderr.write("\n".join([heading, *lines, ""]))
                sys.stderr.flush()


def print_at_exit(edits: Edits) -> None:
    summary = _Summary()
    routes.LISTENERS.append(summary.remember)
    edits.on_undo(lambda: routes.LISTENERS.remove(summary.remember))
    atexit.register(summary.print)
    edits.on_undo(lambda: atexit.unregister(summary.print))
