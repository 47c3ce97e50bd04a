"""Threads and a progress bar for the work on tensors. NumPy and file reads release the interpreter's lock."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_THREADS = 8


def progress_bar(title: str, total_bytes: int, **options: Any) -> Any:
    # A bar redraws itself with control codes, which the commands' sys.stderr would show as text.
    return tqdm(desc=title, total=total_bytes, unit="B", unit_scale=True, file=sys.__stderr__, **options)


def in_threads(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[tuple[_Item, _Result]]:
    """Each item with its result, in order. An error or Ctrl-C does not wait for the items not yet begun."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, _MOST_THREADS))
    try:
        yield from zip(items, pool.map(work, items), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)
