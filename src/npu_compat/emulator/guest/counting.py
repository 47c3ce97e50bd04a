"""What has reached the emulated cards."""

from __future__ import annotations

import ctypes
from collections import Counter
from typing import NamedTuple

_LAUNCHES_KEPT = 1024

CANN = ctypes.CDLL("libascendcl.so")


class CountedLaunch(NamedTuple):
    """One forward call of a fused attention operator."""

    layout: str
    sparse_mode: int
    pairs: int
    """The query-key pairs that the kernel has to visit, for one head."""


class Counters:
    """Counts for this process."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        """By operator name. "host_sync" counts the calls that make the host wait for a value from the card."""
        self.launches: list[CountedLaunch] = []
        """The latest 1,024, oldest first."""

    def reset(self) -> None:
        self.calls.clear()
        self.launches.clear()


COUNTERS = Counters()


def record_launch(launch: CountedLaunch) -> None:
    COUNTERS.launches.append(launch)
    del COUNTERS.launches[:-_LAUNCHES_KEPT]


def tally_attention(operator: str, layout: str) -> None:
    """Count a launch, forward or backward, for the summary of the whole session."""
    CANN.emulatorCount(f"attention:{operator} {layout}".encode())
