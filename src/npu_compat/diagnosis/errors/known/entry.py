"""One known error: how it shows in a log, and what to say about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

# A symptom follows from a cause elsewhere, often on another rank. A warning stops nothing.
Kind = Literal["cause", "symptom", "warning"]


class KnownError(NamedTuple):
    name: str
    cause: str  # It says "may" where the text does not settle the cause.
    remedy: str  # "{}" here or in the cause stands for the detail.
    fragments: tuple[str, ...] = ()  # Literal text; any one is enough.
    codes: tuple[int, ...] = ()  # From CANN's rt_error_codes.h. They count only where the line calls them a code.
    kind: Kind = "cause"
    families: tuple[str, ...] = ()  # The first two characters of CANN's message codes, such as EZ for EZ1001.
    vagueness: int = 0  # A finding is dropped if a less vague one stands near it in the log.
    only_if: str = ""  # A pattern that a fragment's line must also match.
    unless: str = ""  # A pattern that a fragment's line must not match.
    only_with: str = ""  # A symptom that must be in the log too, and that this error then replaces.
    replaces: str = ""  # Vaguer errors that this one makes needless, separated by spaces.
    reads_traceback: bool = False  # The "line" runs from a traceback's innermost frame to its exception.
    # A pattern whose group picks a name, a size or CANN's own reason out of the line, or a function that does so.
    detail: str | Callable[[str], list[str]] = ""
    no_detail: str = ""  # What is said where the line has none.
    needs_detail: bool = False  # A line that has none is not this error.
    meanings: Mapping[str, str] = {}  # Words for the details that are bare result codes.


ECHO = 4  # A finding of this vagueness or more only repeats the error, so it is not printed under a traceback.
DOCTOR = "`npu-compat doctor` shows what is installed."
BLOCKING = "Run again with ASCEND_LAUNCH_BLOCKING=1, so that the traceback names the operator."
DEVICE_LOG = "CANN's own log, under ~/ascend/log, has the details."
# Libraries log a failed import of an optional part, and go on.
HARMLESS = r"\b(WARN|WARNING|INFO)\b|Warning: |\bwarn\("
ATTRIBUTE = r"has no attribute '(\w+)'"
NOT_FOUND = ": cannot open shared object file"
# CANN puts a process id and a time before its reason.
STAMP = r"(?:\[PID: ?\d+\] *)?(?:\d{4}-[\d:.-]+ +)?"
REASON = r"(?!Inner Error)((?:[^\s\d\[]|\[(?!PID))(?:(?!\\n|\[FUNC)[^\r\n]){3,300}?)[. ]*(?=\\n|\[FUNC|$)"
