"""Knows a stand-in's error by its message, for a log that has no traceback. The messages are read from our source."""

from __future__ import annotations

import ast
import functools
import re
from pathlib import Path

_SOURCES = ("standins/**/*.py", "kernels/**/*.py", "attention/checks.py")
_FEWEST_CHARACTERS = 20  # A shorter message may be anyone's.
_LONGEST_LINE = 600


def _pattern_of(error: ast.expr | None) -> str | None:
    if not (isinstance(error, ast.Call) and isinstance(error.func, ast.Name) and error.args):
        return None
    parts = error.args[0].values if isinstance(error.args[0], ast.JoinedStr) else error.args[:1]
    texts = [str(part.value) if isinstance(part, ast.Constant) else "" for part in parts]
    if len("".join(texts)) < _FEWEST_CHARACTERS:
        return None
    # The search first tries a log's lines with all their digits made alike.
    return f"{error.func.id}: " + "".join(re.sub(r"\d", r"\\d", re.escape(text)) or ".{1,100}?" for text in texts)


@functools.cache
def _messages() -> re.Pattern[str]:
    sources = (file.read_bytes() for each in _SOURCES for file in sorted(Path(__file__).parents[2].glob(each)))
    nodes = (node for source in sources if b"raise " in source for node in ast.walk(ast.parse(source)))
    patterns = (_pattern_of(node.exc) for node in nodes if isinstance(node, ast.Raise))
    return re.compile(f"(?:{'|'.join(filter(None, patterns))})$")


def stand_in_message(line: str) -> list[str]:
    """The message, if this line ends with the whole of one that a stand-in raises."""
    found = _messages().search(line.rstrip()) if len(line) < _LONGEST_LINE else None
    return [found[0].partition(": ")[2].rstrip(".")] if found else []
