"""Reads where an error was raised from the end of its traceback."""

from __future__ import annotations

import os
import re

FRAME_START = b'File "'
# The innermost frame, up to twelve lines of its source, and the exception's first line. Lines may have a rank's prefix.
LAST_FRAME = re.compile(
    rb'File "[^\r\n]*(?:[\r\n]+(?![^\r\n]*File ")[^\r\n]*){0,12}?'
    rb"(?:(?:Error|Exception): [^\r\n]*|(?<!raise )\b\w+Error(?=[\r\n]|\Z)|KeyboardInterrupt)"
)
# Each names the package, the surest first. The hooks under a live traceback write the first form.
_PACKAGE_NAMES = (
    r"No module named '(\w+)\.",
    r"' from (?:partially initialized module )?'(\w+)",
    r'", in module (\w+)',
    r'File "[^"]*-packages/(\w+)',
)


def package_of(ending: str) -> list[str]:
    """The top-level package whose code raised the error, if the end of the traceback shows it."""
    for pattern in _PACKAGE_NAMES:
        if found := re.search(pattern, ending):
            return [found[1]]
    file = re.match(r'File "([^"]*)"', ending)
    return _package_in_a_checkout(file[1].split("/")[:-1]) if file else []


def _package_in_a_checkout(folders: list[str]) -> list[str]:
    """A log may come from another machine, where a package's folder is known only by its usual place."""
    for depth, folder in enumerate(folders[1:], 1):
        parent = folders[depth - 1].lower().replace("-", "_")
        is_usual_place = parent == "src" or (parent.startswith(folder) and len(folder) > 2)
        if folder.isidentifier() and (
            is_usual_place or os.path.isfile("/".join([*folders[: depth + 1], "__init__.py"]))
        ):
            return [folder]
    return []
