"""Walks a repository, or follows a script's imports, and hands each file to the reader for its kind."""

from __future__ import annotations

import collections
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from npu_compat.diagnosis.scan import incompatibilities, notebooks, python_source, scripts
from npu_compat.diagnosis.scan.facts import Code, Hit, ModuleFacts
from npu_compat.diagnosis.scan.project import Project, root_above
from npu_compat.diagnosis.scan.verdicts import UNSURE, Judge, Sighting

_NOT_THE_PROJECT = frozenset(
    {".git", ".hg", ".svn", ".tox", ".nox", ".eggs", ".ipynb_checkpoints", "__pycache__", "node_modules"}
    | {"site-packages", "dist-packages"}
)
_MARKS_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_LARGEST_FILE = 200 << 20
_MAIN_BLOCK = re.compile(r"^if __name__ ==", re.MULTILINE)
_MOST_FILES_SEARCHED = 50_000
_MOST_REEXPORTS = 8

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
    guarded: bool  # False for a blocker.
    text: str
    alternative: str
    why_guarded: str | None
    unsure: bool  # True if it is no blocker only because the scan cannot tell that a job reaches it.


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
    unfollowed: list[Occurrence] = field(default_factory=list)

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
    settings: list[dict[str, str]] = field(default_factory=list)  # The options that each shell script sets.

    def add(self, path: Path, file: str, cell: int | None, source: str, hits: Iterable[Hit]) -> None:
        lines = source.split("\n")
        for hit in sorted(hits, key=lambda hit: (hit.line, hit.incompatibility, hit.guarded)):
            self.sightings.append(Sighting(path, file, cell, lines[hit.line - 1].strip()[:200].replace("\t", " "), hit))

    def _lacking(self, name: Code) -> incompatibilities.Incompatibility | None:
        """What a module's name stands for if its import failed. The module may have it from another."""
        for _ in range(_MOST_REEXPORTS):
            facts = self.modules.get(name.file)
            if facts is None or name.scope not in facts.borrowed or name.scope in facts.absent:
                return facts.absent.get(name.scope) if facts else None
            name = facts.borrowed[name.scope]
        return None

    def _real_sightings(self) -> list[Sighting]:
        real: dict[object, Sighting] = {}
        for each in self.sightings:
            if found := self._lacking(each.hit.origin) if each.hit.origin else each.hit.incompatibility:
                hit = each.hit._replace(incompatibility=found)
                real.setdefault((each.path, each.cell, hit.line, found), each._replace(hit=hit))
        return list(real.values())

    def judged(self, scripts: Sequence[Path] = ()) -> ScanReport:
        sightings = self._real_sightings()
        # A folder's shell scripts may be different jobs, so their options count only if there is one.
        given = dict(collections.ChainMap(*self.settings)) if scripts or len(self.settings) == 1 else {}
        reasons = Judge(self.project, self.modules, scripts, given).reasons(sightings)
        for (_, file, cell, text, hit), why in zip(sightings, reasons, strict=True):
            found = hit.incompatibility
            each = Occurrence(file, cell, hit.line, found.name, bool(why), text, found.alternative, why, why in UNSURE)
            if found is not incompatibilities.UNFOLLOWED:
                (self.report.notes if found is incompatibilities.SUPPLIED else self.report.findings).append(each)
            elif scripts and why in (None, "behind a condition"):
                self.report.unfollowed.append(each._replace(guarded=True, unsure=True))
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
    is_too_deep = isinstance(error, RecursionError | MemoryError)
    return f"cannot be parsed: {'it is nested too deeply' if is_too_deep else error}"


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
        collected.settings += [scripts.settings_in(text)] if kind == "shell" else []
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


def _started_by(launcher: Path, shown: str, collected: _Collected) -> list[Path]:
    """The files that a shell script or a notebook starts. The folders that it makes importable are noted too."""
    try:
        kind = kind_of(launcher)
        if kind not in ("shell", "notebook"):
            return []
        text = _text_of(launcher) if kind == "shell" else notebooks.shell_in(_text_of(launcher))
    except _UNREADABLE:  # Reading the file reports this.
        return []
    project, entered = collected.project, scripts.folders_entered(text)
    for folder in *scripts.import_path(text), *(entered if kind == "notebook" else ()):
        project.search_also(folder, launcher)
    installed = {name: file for name, file, _ in project.commands()}

    def files_in(shell: str) -> list[Path]:
        commands = (installed[name] for name in sorted(scripts.programs_in(shell) & installed.keys()))
        return [*project.started_by(launcher, scripts.python_targets(shell), entered), *commands]

    if kind == "shell":
        lines = (line for line, command in scripts.python_commands(text) if not files_in(command))
        hits = (Hit(line, incompatibilities.UNFOLLOWED, is_use=True) for line in lines)
        collected.add(launcher, shown, None, text, hits)
    return files_in(text)


def _scan_from(script: Path) -> ScanReport:
    start = Path(os.path.abspath(script))
    collected = _Collected(Project(root_above(start)))
    starts, waiting, seen = [start], [start], set()
    workers: set[Path] = set()  # Python code starts these, so whether they run depends on that code.
    for path in waiting:
        if path in seen:
            continue
        seen.add(path)
        shown = os.path.normpath(script.parent / os.path.relpath(path, start.parent))
        is_script = path in starts or path in workers
        if is_script and path.stem not in ("__init__", "__main__"):
            collected.project.search_also(os.path.abspath(path.parent), path)
        started = _started_by(path, shown, collected) if is_script else []
        starts += started
        waiting += started
        _read(path, shown, collected, is_script)
        facts = collected.modules.get(path, ModuleFacts())
        workers.update(
            code.file for imports in facts.imports.values() for code, _ in imports if code.scope == "__main__"
        )
        waiting += sorted(facts.imported_files() - seen)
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
