"""Which way the work went: attention routes, and fallbacks with their one notice."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal

from npu_compat.core import callers

# "changed" is a request that is met another way for free. "costly" takes more time or memory than on CUDA, for a reason
# that the first three kinds do not name. "wrong" is a result that is known to differ from what the caller meant.
Kind = Literal["cpu", "unfused", "eager", "costly", "precision", "changed", "wrong"]


class FallbackWarning(UserWarning):
    """A call took another route than on CUDA. The result is right, unless the message says that it may not be."""


# By route name, such as "npu_fusion_attention TND". Attention adds one for each launch.
ATTENTION: Counter[str] = Counter()

# By the name of a class or function that could be fused: its "kind", whether it is "fused", and "why" not.
FUSIONS: dict[str, dict[str, Any]] = {}
# These are called with the text of each new notice.
LISTENERS: list[Callable[[str], None]] = []

_fallbacks: dict[tuple[Kind, str], tuple[str, Counter[tuple[str, int]]]] = {}
_lock = threading.Lock()
_muted_threads: list[int] = []


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Counts and announces no fallback of this thread, for work that is ours and not the program's."""
    _muted_threads.append(threading.get_ident())
    try:
        yield
    finally:
        _muted_threads.remove(threading.get_ident())


def fallback(kind: Kind, what: str, why: str) -> None:
    """Count one use of a slower or different route, and announce the first.

    `what` is a short fixed name, since each one is kept; `why` is the sentence that the user reads.
    """
    if _muted_threads and threading.get_ident() in _muted_threads:
        return
    file, line = callers.user_line()
    with _lock:
        first = (kind, what) not in _fallbacks
        _fallbacks.setdefault((kind, what), (why, Counter()))[1][file, line] += 1
    if first:
        for listener in LISTENERS:
            listener(why)
        warnings.warn_explicit(f"npu_compat: {why}", FallbackWarning, file, line)


def snapshot() -> dict[str, Any]:
    with _lock:
        fallbacks = [
            {
                "kind": kind,
                "what": what,
                "why": why,
                "count": sum(places.values()),
                "places": [{"file": file, "line": line, "count": n} for (file, line), n in places.most_common()],
            }
            for (kind, what), (why, places) in _fallbacks.items()
        ]
    fusions = {name: dict(entry) for name, entry in list(FUSIONS.items())}
    return {"attention": dict(ATTENTION), "fallbacks": fallbacks, "fusions": fusions}


def reset() -> None:
    """Forget the counts, so that each notice is given again."""
    with _lock:
        _fallbacks.clear()
    ATTENTION.clear()
