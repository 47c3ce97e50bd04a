"""Keeps control codes in file names, logs and configs from reaching the terminal.

Every command runs inside `control_codes_escaped`, so a plain ``print`` is safe.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

# The C0 and C1 controls except tab and line feed, and the Unicode controls that break a line or reorder text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_COLOURS = {"red": 31, "green": 32, "yellow": 33, "dim": 2, "bold": 1}
# This mark stands for the start of our own colour codes. It is random, so that no input can contain it.
_COLOUR_MARK = os.urandom(8).hex()


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda control: ascii(control[0])[1:-1], text)


def one_line(text: object) -> str:
    """Text for a table cell or a list, where a line break in a file name would look like another entry."""
    return _escaped(str(text)).replace("\n", r"\n").replace("\t", r"\t")


def paint(text: str, colour: str | None) -> str:
    """Colour for a terminal, plain text for anything else."""
    if colour and isinstance(sys.stdout, _EscapingStream) and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return f"{_COLOUR_MARK}{_COLOURS[colour]}m{text}{_COLOUR_MARK}0m"
    return text


class _EscapingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        if isinstance(stream, io.TextIOWrapper):  # Logs and file names hold text that the locale may lack.
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        self._stream.write(_escaped(text.replace("\r\n", "\n")).replace(_COLOUR_MARK, "\x1b["))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def control_codes_escaped() -> Iterator[None]:
    """Inside the block, stdout and stderr show a control code as text, such as ``\\x1b``."""
    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (stream and _EscapingStream(stream) for stream in streams)  # A closed stream is None.
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams
