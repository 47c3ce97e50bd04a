"""Walks a repository, and hands each file to the reader for its kind."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from npu_compat.diagnosis.scan import fallbacks, incompatibilities, notebooks, python_source, scripts
from npu_compat.diagnosis.scan.incompatibilities import Hit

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
    "cuda": lambda text: [
        Hit(text.count("\n", 0, max(text.find("__global__"), 0)) + 1, incompatibilities.CUDA_EXTENSION)
    ],
}


class Occurrence(NamedTuple):
    file: str
    cell: int | None  # A notebook's cell, within which the line is then counted.
    line: int
    what: str
    guarded: bool  # True if a job runs without it.
    text: str
    alternative: str
    why_guarded: str | None


class Skipped(NamedTuple):
    file: str
    reason: str


@dataclass
class ScanReport:
    files_read: int = 0
    python_files_read: int = 0
    findings: list[Occurrence] = field(default_factory=list)
    notes: list[Occurrence] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def read_nothing(self) -> bool:
        """Reading a requirements file says nothing of the code beside it that could not be read."""
        return not self.files_read or bool(self.skipped and not self.python_files_read)


class _Sighting(NamedTuple):
    file: str
    cell: int | None
    text: str
    hit: Hit


@dataclass
class _Collected:
    """What the files gave. A hit is judged only after all of them are read, since its guard may be in another."""

    report: ScanReport = field(default_factory=ScanReport)
    sightings: list[_Sighting] = field(default_factory=list)
    modules: dict[str, fallbacks.ModuleFacts] = field(default_factory=dict)

    def add(self, file: str, cell: int | None, source: str, hits: Iterable[Hit]) -> None:
        lines = source.split("\n")
        listed = set()
        for hit in sorted(hits):
            if (hit.line, hit.incompatibility) not in listed:
                listed.add((hit.line, hit.incompatibility))
                self.sightings.append(_Sighting(file, cell, lines[hit.line - 1].strip()[:200].replace("\t", " "), hit))

    def judged(self) -> ScanReport:
        graph = fallbacks.ReferenceGraph(self.modules)

        def why_guarded(file: str, hit: Hit) -> str | None:
            if hit.guarded:
                return "guarded"
            if hit.is_use and graph.guards(file, hit):
                return "guarded by its callers"
            if hit.is_use:
                return "only in a test" if file in tests else None
            return "harmless to install" if hit.incompatibility.installs else None

        # A file or folder that is named for scanning is the job, even if it looks like a test.
        tests = set(filter(fallbacks.is_test, self.modules))
        tests = tests if len(tests) < len(self.modules) else set()
        reasons = [why_guarded(file, hit) for file, _, _, hit in self.sightings]
        uses = [
            (each.hit.incompatibility, why)
            for each, why in zip(self.sightings, reasons, strict=True)
            if each.hit.is_use
        ]
        optional = {used for used, _ in uses} - {used for used, why in uses if why is None}
        for (file, cell, text, hit), why in zip(self.sightings, reasons, strict=True):
            found = hit.incompatibility
            why = why or ("each use is guarded" if found in optional else None)
            occurrence = Occurrence(file, cell, hit.line, found.name, bool(why), text, found.alternative, why)
            (self.report.notes if found is incompatibilities.SUPPLIED else self.report.findings).append(occurrence)
        return self.report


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


def _read_file(path: Path, kind: str, shown: str, collected: _Collected) -> None:
    def is_local(module: str) -> bool:
        """Beside a script, apex.py is what `import apex` finds. Inside a package it is not."""
        return (path.parent / f"{module}.py").is_file() and not (path.parent / "__init__.py").exists()

    text = _text_of(path)
    reader = python_source.Reader(is_local)
    report = collected.report
    if not text.strip() and kind != "notebook":  # An empty file must not earn an all-clear.
        return
    if kind == "python":
        collected.add(shown, None, text, reader.read(python_source.parse(text)))
    elif kind == "notebook":
        cells, skipped_before = list(notebooks.code_cells(text)), len(report.skipped)
        for cell, source in cells:
            try:
                collected.add(shown, cell, source, notebooks.in_cell(source, reader))
            except _UNREADABLE as error:
                report.skipped.append(Skipped(shown, f"cell {cell} {_reason(error)}"))
        if len(report.skipped) - skipped_before == len(cells) > 0:
            return
    else:
        collected.add(shown, None, text, _LINE_READERS[kind](text))
    report.files_read += 1
    if kind in ("python", "notebook"):
        report.python_files_read += 1
        collected.modules[shown] = reader.facts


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
    collected = _Collected()
    result = collected.report
    root.stat()
    is_folder = root.is_dir()
    if not is_folder and kind_of(root) is None:
        raise ValueError("it is not a folder, Python source, a notebook, a shell script or a requirements file")
    for path in _files(root, result) if is_folder else [root]:
        shown = str(path.relative_to(root) if is_folder else path)
        try:
            if kind := kind_of(path):
                _read_file(path, kind, shown, collected)
        except _UNREADABLE as error:
            result.skipped.append(Skipped(shown, _reason(error)))
    return collected.judged()
