"""Walks a repository, and hands each file to the reader for its kind."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from npu_compat.diagnosis.scan import notebooks, obstacles, python_source, scripts
from npu_compat.diagnosis.scan.obstacles import Hit

_NOT_THE_PROJECT = frozenset(
    {".git", ".hg", ".svn", ".tox", ".nox", ".eggs", ".ipynb_checkpoints", "__pycache__", "node_modules"}
    | {"site-packages", "dist-packages"}
)
_MARKS_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_LARGEST_FILE = 200 << 20

# Each key is a pattern for the end of a file's path.
_KINDS = {
    r"\.pyw?": "python",
    r"\.ipynb": "notebook",
    r"\.(sh|bash|zsh|slurm|sbatch|dockerfile)|/dockerfile[^/]*": "shell",
    r"(requirements|constraints)[^/]*\.(txt|in)|/requirements/[^/]*\.(txt|in)": "requirements",
    r"/(environment|conda)[^/]*\.ya?ml": "requirements",
    r"/pyproject\.toml": "pyproject",
    r"\.cu": "cuda",
}
_LINE_READERS: dict[str, Callable[[str], Iterable[Hit]]] = {
    "shell": scripts.in_shell,
    "requirements": scripts.in_requirements,
    "pyproject": scripts.in_pyproject,
    "cuda": lambda text: [Hit(text.count("\n", 0, max(text.find("__global__"), 0)) + 1, obstacles.CUDA_EXTENSION)],
}


class Occurrence(NamedTuple):
    file: str
    cell: int | None  # A notebook's cell, within which the line is then counted.
    line: int
    what: str
    guarded: bool
    text: str
    alternative: str


class Skipped(NamedTuple):
    file: str
    reason: str


@dataclass
class ScanReport:
    files_read: int = 0
    findings: list[Occurrence] = field(default_factory=list)
    notes: list[Occurrence] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def add(self, file: str, cell: int | None, source: str, hits: Iterable[Hit]) -> None:
        lines = source.split("\n")
        listed = set()
        for line, obstacle, guarded in sorted(hits):
            if (line, obstacle) not in listed:
                listed.add((line, obstacle))
                text = re.sub(r"[\x00-\x1f\x7f]", " ", lines[line - 1].strip()[:200])
                finding = Occurrence(file, cell, line, obstacle.name, guarded, text, obstacle.alternative)
                (self.notes if obstacle is obstacles.SUPPLIED else self.findings).append(finding)


def kind_of(path: Path) -> str | None:
    name = f"/{path.absolute().parent.name}/{path.name}".lower()
    for pattern, kind in _KINDS.items():
        if re.search(f"(?:{pattern})$", name):
            return kind
    if path.suffix or not path.is_file():
        return None
    with path.open("rb") as file:
        interpreter = re.match(rb"#!.*?\b(python[\d.]*|bash|sh|zsh)\b", file.readline(200))
    return None if interpreter is None else "python" if interpreter[1].startswith(b"python") else "shell"


def _text_of(path: Path) -> str:
    if not path.is_file():
        path.stat()  # For a broken link, this says what is wrong.
        raise ValueError("it is not a regular file")
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MB")
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _reason(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return f"cannot be parsed: {error.msg}" + (f" (line {error.lineno})" if error.lineno else "")
    if isinstance(error, OSError):
        return f"cannot be read: {error.strerror or error}"
    return f"cannot be parsed: {error or 'it is nested too deeply'}"


_UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError, MemoryError)


def _read_file(path: Path, kind: str, shown: str, result: ScanReport) -> None:
    def is_local(module: str) -> bool:
        """Beside a script, apex.py is what `import apex` finds. Inside a package it is not."""
        return (path.parent / f"{module}.py").is_file() and not (path.parent / "__init__.py").exists()

    text = _text_of(path)
    reader = python_source.Reader(is_local)
    if kind == "python":
        result.add(shown, None, text, reader.read(python_source.parse(text)))
    elif kind == "notebook":
        for cell, source in notebooks.code_cells(text):
            try:
                result.add(shown, cell, source, notebooks.in_cell(source, reader))
            except _UNREADABLE as error:
                result.skipped.append(Skipped(shown, f"cell {cell} {_reason(error)}"))
    else:
        result.add(shown, None, text, _LINE_READERS[kind](text))
    result.files_read += 1


def _files(root: Path, result: ScanReport) -> Iterator[Path]:
    """Links to folders are not followed: one that stays inside repeats files, and any other is not the project."""

    def unreadable(error: OSError) -> None:
        if Path(error.filename) == root:
            raise error
        result.skipped.append(Skipped(os.path.relpath(error.filename, root), _reason(error)))

    for folder, folders, files in os.walk(root, onerror=unreadable):
        folders[:] = sorted(
            name
            for name in folders
            if name not in _NOT_THE_PROJECT
            and not any(os.path.exists(os.path.join(folder, name, mark)) for mark in _MARKS_AN_ENVIRONMENT)
        )
        # "._train.py" is the metadata that macOS leaves in an archive.
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("._"))


def scan(root: Path) -> ScanReport:
    """Raises OSError if `root` cannot be read, and ValueError if it is a file of no kind that we know."""
    result = ScanReport()
    root.stat()
    is_folder = root.is_dir()
    if not is_folder and kind_of(root) is None:
        raise ValueError("it is not a folder, Python source, a notebook, a shell script or a requirements file")
    for path in _files(root, result) if is_folder else [root]:
        shown = str(path.relative_to(root) if is_folder else path)
        try:
            if kind := kind_of(path):
                _read_file(path, kind, shown, result)
        except _UNREADABLE as error:
            result.skipped.append(Skipped(shown, _reason(error)))
    return result
