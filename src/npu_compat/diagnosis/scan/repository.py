"""Walks a repository, or follows a script's imports, and hands each file to the reader for its kind."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from npu_compat.diagnosis.scan import incompatibilities, notebooks, python_source, scripts
from npu_compat.diagnosis.scan.incompatibilities import Hit
from npu_compat.diagnosis.scan.project import Project, root_above
from npu_compat.diagnosis.scan.reach import ModuleFacts
from npu_compat.diagnosis.scan.verdicts import Judge, Sighting

_NOT_THE_PROJECT = frozenset(
    {".git", ".hg", ".svn", ".tox", ".nox", ".eggs", ".ipynb_checkpoints", "__pycache__", "node_modules"}
    | {"site-packages", "dist-packages"}
)
_MARKS_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_LARGEST_FILE = 200 << 20
_MAIN_BLOCK = re.compile(r"^if __name__ ==", re.MULTILINE)
_MOST_FILES_SEARCHED = 50_000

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


@dataclass
class _Collected:
    """What the files gave. A hit is judged only after all of them are read, since its guard may be in another."""

    project: Project
    report: ScanReport = field(default_factory=ScanReport)
    sightings: list[Sighting] = field(default_factory=list)
    modules: dict[Path, ModuleFacts] = field(default_factory=dict)

    def add(self, path: Path, file: str, cell: int | None, source: str, hits: Iterable[Hit]) -> None:
        lines = source.split("\n")
        listed = set()
        for hit in sorted(hits, key=lambda hit: (hit.line, hit.incompatibility, hit.guarded)):
            if (hit.line, hit.incompatibility) not in listed:
                listed.add((hit.line, hit.incompatibility))
                text = lines[hit.line - 1].strip()[:200].replace("\t", " ")
                self.sightings.append(Sighting(path, file, cell, text, hit))

    def judged(self, scripts: Iterable[Path] = ()) -> ScanReport:
        judge = Judge(self.project, self.modules, [script for script in scripts if script in self.modules])
        for (_, file, cell, text, hit), why in zip(self.sightings, judge.reasons(self.sightings), strict=True):
            found = hit.incompatibility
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


def _read_file(path: Path, kind: str, shown: str, collected: _Collected, is_script: bool) -> None:
    text = _text_of(path)
    reader = python_source.Reader(collected.project, path)
    reader.facts.is_script = (
        is_script or kind == "notebook" or path.stem == "__main__" or bool(_MAIN_BLOCK.search(text))
    )
    report = collected.report
    if not text.strip() and kind != "notebook":  # An empty file must not earn an all-clear.
        return
    if kind == "python":
        collected.add(path, shown, None, text, reader.read(python_source.parse(text)))
    elif kind == "notebook":
        cells, skipped_before = list(notebooks.code_cells(text)), len(report.skipped)
        for cell, source in cells:
            try:
                collected.add(path, shown, cell, source, notebooks.in_cell(source, reader))
            except _UNREADABLE as error:
                report.skipped.append(Skipped(shown, f"cell {cell} {_reason(error)}"))
        if len(report.skipped) - skipped_before == len(cells) > 0:
            return
    else:
        collected.add(path, shown, None, text, _LINE_READERS[kind](text))
    report.files_read += 1
    if kind in ("python", "notebook"):
        report.python_files_read += 1
        collected.modules[path] = reader.facts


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


def _read(path: Path, shown: str, collected: _Collected, is_script: bool = False) -> None:
    try:
        if kind := kind_of(path):
            _read_file(path, kind, shown, collected, is_script)
    except _UNREADABLE as error:
        collected.report.skipped.append(Skipped(shown, _reason(error)))


def _started_by(shell_script: Path, project: Project) -> Iterator[Path]:
    """The project's files that a shell script names. It may be run from its own folder or from one above."""
    text = _text_of(shell_script)
    folders = [folder for folder in shell_script.parents if folder.is_relative_to(project.root)]
    folders += [folder / entered.lstrip("/") for entered in scripts.folders_entered(text) for folder in folders]
    for name in scripts.python_targets(text):
        if name.endswith((".py", ".sh")):
            # The start of a path may be a variable, or a folder of another machine.
            parts = name.split("/")
            places = (folder.joinpath(*parts[start:]) for start in range(len(parts)) for folder in folders)
            yield from [Path(os.path.abspath(place)) for place in places if os.path.isfile(place)][:1]
        else:
            yield from project.resolve(f"{name}.__main__", shell_script)[0]


def _scan_from(script: Path) -> ScanReport:
    start = Path(os.path.abspath(script))
    collected = _Collected(Project(root_above(start)))
    starts, waiting, seen = [start], [start], set()
    for path in waiting:
        if path in seen:
            continue
        seen.add(path)
        shown = os.path.normpath(script.parent / os.path.relpath(path, start.parent))
        if path in starts and path.stem not in ("__init__", "__main__"):
            collected.project.search_also(os.path.abspath(path.parent), path)
        _read(path, shown, collected, path in starts)
        if path in starts and all(each.file != shown for each in collected.report.skipped) and kind_of(path) == "shell":
            started = list(_started_by(path, collected.project))
            starts += started
            waiting += started
        facts = collected.modules.get(path, ModuleFacts())
        waiting += sorted({file for imports in facts.imports.values() for file, _ in imports} - seen)
    return collected.judged(starts)


def scan(root: Path) -> ScanReport:
    """Raises OSError if `root` cannot be read, and ValueError if it is a file of no kind that we know."""
    root.stat()
    if not root.is_dir():
        if kind_of(root) is None:
            raise ValueError("it is not a folder, Python source, a notebook, a shell script or a requirements file")
        return _scan_from(root)
    report = ScanReport()
    return scan_files(root, _files(root, report), report)


def scan_files(root: Path, files: Iterable[Path], report: ScanReport | None = None) -> ScanReport:
    collected = _Collected(Project(root.resolve()), report or ScanReport())
    for path in files:
        shown = path.relative_to(root)
        _read(collected.project.root / shown, str(shown), collected)
    return collected.judged()


def python_files(root: Path) -> list[Path]:
    """A folder may also hold a data set, so the search ends early."""
    files = itertools.islice(_files(root, ScanReport()), _MOST_FILES_SEARCHED)
    return [file for file in files if file.suffix == ".py" and file.is_file() and os.access(file, os.R_OK)]
