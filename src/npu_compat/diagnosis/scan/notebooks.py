"""Splits a Jupyter notebook into Python and shell code, line for line."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterator

from npu_compat.diagnosis.scan import python_source, scripts
from npu_compat.diagnosis.scan.facts import Hit

_SHELL_CELL = re.compile(r"%%(bash|sh|script (ba)?sh|writefile .*\.sh)\b")
_PYTHON_CELL = re.compile(r"%%(time|timeit|capture|prun|python3?|writefile .*\.py)\b")
_TIMED_LINE = re.compile(r"^(\s*)%time\s+")
_MAGIC_LINE = re.compile(r"(\s*)(?:(?:[\w.]+(?:, *\w+)* *= *)?[!%]+(?!=)|(?=(?:pip3?|conda|cd|ls) +[^=\s]))(.*)")
_HELP_LINE = re.compile(r"(\s*)(?:\?+[\w.*]+|[\w.*]+\?+)\s*$")


def code_cells(text: str) -> Iterator[tuple[int, str]]:
    """Each code cell, numbered from 1 among all cells. Raises ValueError for what is not a notebook."""
    try:
        notebook = json.loads(text)
        cells = notebook["cells"] if "cells" in notebook else notebook["worksheets"][0]["cells"]
        for number, cell in enumerate(cells, 1):
            if cell["cell_type"] == "code":
                yield number, "".join(cell.get("source") or cell.get("input") or "").replace("\r\n", "\n")
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("it is JSON, but not a notebook") from error


def _python_and_shell(source: str) -> tuple[str, str]:
    python, shell = [], []
    continued = False
    for raw in source.split("\n"):
        line = _TIMED_LINE.sub(r"\1", raw)
        if continued:
            code, command = "", line
        elif magic := _MAGIC_LINE.match(line):
            code, command = f"{magic[1]}pass", magic[2]
        else:
            code, command = _HELP_LINE.sub(r"\1pass", line) if _HELP_LINE.match(line) else line, ""
        python.append(code)
        shell.append(command)
        continued = command.endswith("\\")
    return textwrap.dedent("\n".join(python)), "\n".join(shell)


def shell_in(text: str) -> str:
    """The commands and magics of a whole notebook."""
    cells = (source for _, source in code_cells(text))
    return "\n".join(each if _SHELL_CELL.match(each.lstrip()) else _python_and_shell(each)[1] for each in cells)


def in_cell(source: str, reader: python_source.Reader) -> list[Hit]:
    """Raises SyntaxError for a cell that is not Python even without its magics."""
    opening = source.lstrip()
    if _SHELL_CELL.match(opening):
        return list(scripts.in_shell(source))
    if opening.startswith("%%") and not _PYTHON_CELL.match(opening):
        return []
    try:
        return reader.read(python_source.parse(source))
    except SyntaxError:
        python, shell = _python_and_shell(source)
    return [*reader.read(python_source.parse(python)), *scripts.in_shell(shell)]
