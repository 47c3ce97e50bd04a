"""Finds the files of a project that an import names, without running anything."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from npu_compat.core import packages
from npu_compat.diagnosis.scan.conditions import Machine

_MAX_PACKAGE_DEPTH = 32
_MARKS_A_PROJECT = (".git", "pyproject.toml", "setup.py")
_SOURCE_FOLDERS = ("", "src", "python", "lib")
_TEST_FILE = re.compile(r"(^|/)((unit_|functional_)?tests?/|conftest\.py$)")
_TEST_NAME = re.compile(r"(^|/)test_[^/]*$|_test\.py$")
_MAIN_BLOCK = re.compile(rb"^if __name__ ==", re.MULTILINE)
_EXPORTS = re.compile(rb"^__all__\b[^=\n]*=\s*[\[(]([^\])]*)", re.MULTILINE)
_SIDE_FOLDER = re.compile(
    r"(^|/)(\.\w+|docs?|dockers?|examples?|demos?|tutorials?|notebooks?|bench(marks?)?|tools|scripts|ci|cicd|"
    r"applications|experimental|third_party|3rdparty)/"
)
_JOB = re.compile(r"(^|/)(tools|scripts)/((pre)?train|fine_?tune)(_net)?\.py$")
_DECLARED_EXTENSION = re.compile(rb"(?:CUDAExtension|\bextension)\(\s*(?:name\s*=\s*)?['\"]([\w.]+)['\"]")
_COMMAND = re.compile(rb"(?<![\w-])([\w-]+)['\"]?\s*=\s*['\"]?([\w.]+):(\w+)['\"]")
_DEEPEST_SETUP = 4


def is_test(file: str, scopes: Iterable[str] = ("test",)) -> bool:
    """A file such as test_net.py that defines no test is a script that evaluates a model."""
    has_tests = any(scope.rpartition(".")[2].lower().startswith("test") for scope in scopes)
    return bool(_TEST_FILE.search(file) or (has_tests and _TEST_NAME.search(file)))


def is_aside(file: str) -> bool:
    """Whether a file lies among a project's examples, tools or documents, and not in its main code."""
    return bool(_SIDE_FOLDER.search(_JOB.sub(r"\1", file)))


def root_above(script: Path) -> Path:
    """The nearest folder that looks like a project's top, or else the one above the script's package."""
    marked = (folder for folder in script.parents if any((folder / mark).exists() for mark in _MARKS_A_PROJECT))
    unmarked = (
        each for each in script.parents if not ((each / "__init__.py").exists() or each.name in ("tools", "scripts"))
    )
    return next(marked, None) or next(unmarked, script.parent)


def _matches_in(files: Iterable[Path], pattern: re.Pattern[bytes]) -> Iterator[re.Match[bytes]]:
    for file in files:
        if os.path.isfile(file) and os.access(file, os.R_OK):
            yield from pattern.finditer(file.read_bytes())


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._is_file = functools.cache(os.path.isfile)
        self._search_path = functools.cache(self._folders_searched_from)
        self._holds_a_script = functools.cache(lambda folder: any(_matches_in(folder.glob("*.py"), _MAIN_BLOCK)))
        self._added_folders: dict[Path, None] = {}

    @functools.cached_property
    def extensions(self) -> set[str]:
        """The modules that a setup.py of the project compiles from CUDA."""
        setups = (file for depth in range(_DEEPEST_SETUP) for file in self.root.glob("[!.]*/" * depth + "setup.py"))
        return {found[1].decode() for found in _matches_in(setups, _DECLARED_EXTENSION)}

    def commands(self) -> Iterator[tuple[str, Path, str]]:
        """The name, the file and the function of each command that the project installs."""
        for found in _matches_in([self.root / "pyproject.toml", self.root / "setup.py"], _COMMAND):
            files, rest = self.resolve(found[2].decode(), self.root / "setup.py")
            if files and not rest:
                yield found[1].decode(), files[-1], found[3].decode()

    def search_also(self, folder: str, file: Path) -> None:
        """Notes a folder that this file puts on sys.path. It may be relative to any folder above the file."""
        places = (Path(os.path.normpath(each / folder)) for each in file.parents if each.is_relative_to(self.root))
        self._added_folders.update((place, None) for place in places if os.path.isdir(place))

    def is_package(self, folder: Path) -> bool:
        return self._is_file(folder / "__init__.py")

    def machine_for(self, file: Path) -> Machine:
        """The layer shows some packages only the NPU, and some only CUDA."""
        tops = {each.name for each in file.parents if self.is_package(each) and not self.is_package(each.parent)}
        return Machine(tops.isdisjoint(packages.NATIVE_BY_DEFAULT), tops.isdisjoint(packages.CUDA_ONLY))

    def _folders_searched_from(self, folder: Path) -> list[Path]:
        """sys.path is unknown. It may hold the file's own folder, or any folder above it that is not a package."""
        above = [each for each in (folder, *folder.parents) if each.is_relative_to(self.root)]
        # The root may itself be a package, which its own files import by name.
        above += [self.root.parent] if self.is_package(self.root) else []
        homes = [each for each in above if each == self.root or not self.is_package(each)]
        return [home / inner for home in homes for inner in _SOURCE_FOLDERS if (home / inner).is_dir()]

    def _files_under(self, folder: Path, parts: list[str]) -> tuple[list[Path], int]:
        """The files that importing these names runs, and how many of the names are modules or folders."""
        files = []
        for depth, part in enumerate(parts):
            folder = folder / part
            if self.is_package(folder):
                files.append(folder / "__init__.py")
            elif self._is_file(f"{folder}.py"):
                return [*files, Path(f"{folder}.py")], depth + 1
            elif not os.path.isdir(folder):
                return files, depth
        return files, len(parts)

    def resolve(
        self, dotted: str, importer: Path, is_script: bool = False, guesses: bool = True
    ) -> tuple[list[Path], list[str]]:
        """The project's files that this import runs, and the rest of the name, which is not a file of the project."""
        level = len(dotted) - len(dotted.lstrip("."))
        parts = dotted.lstrip(".").split(".")[:_MAX_PACKAGE_DEPTH]
        if level:
            base = importer.parents[min(level, len(importer.parents)) - 1]
            files, found = self._files_under(base, parts)
            return [base / "__init__.py"] * self.is_package(base) + files, parts[found:]
        folders = self._search_path(importer.parent)
        if guesses:
            folders = [importer.parent] * is_script + folders + list(self._added_folders)
            # A script finds the modules beside it by their bare names, and so do they.
            is_beside = parts[0] not in sys.stdlib_module_names and self._is_file(importer.parent / f"{parts[0]}.py")
            folders += [importer.parent] * (is_beside and self._holds_a_script(importer.parent))
        candidates = (self._files_under(folder, parts) for folder in folders)
        files, found = next((each for each in candidates if each[0]), ([], 0))
        return files, parts[found:]

    def modules_like(self, template: str, importer: Path) -> dict[str, str]:
        """The project's modules that fit a dotted name with "*" in it, and what the first "*" stands for in each."""
        start, _, end = template.partition("*")
        package, dot, prefix = start.rpartition(".")
        is_relative = bool(dot) and not package.strip(".")
        base = start[: len(start) - len(prefix)]
        files, rest = self.resolve(package, importer) if dot and not is_relative else ([], [])
        if is_relative:
            folders = [importer.parents[min(len(base), len(importer.parents)) - 1]]
        elif files and not rest:
            folders = [files[-1].parent]
        else:
            folders = [home.joinpath(*package.split(".")) for home in self._search_path(importer.parent)]
        suffix, dot, inner = end.partition(".")
        fits = re.compile(re.escape(prefix) + r"(\w+)" + re.escape(suffix).replace(r"\*", r"\w*"))
        names = (each.name.removesuffix(".py") for folder in folders for each in sorted(folder.glob("[!_.]*")))
        found = {f"{base}{each[0]}{dot}{inner}": each[1] for each in map(fits.fullmatch, names) if each}
        return {name: part for name, part in found.items() if self.has_module(name, importer)}

    def has_module(self, dotted: str, importer: Path) -> bool:
        files, rest = self.resolve(dotted, importer)
        return bool(files) and not rest

    def exported_by(self, file: Path) -> list[str]:
        return [name.decode() for found in _matches_in([file], _EXPORTS) for name in re.findall(rb"\w+", found[1])]

    def started_by(self, launcher: Path, targets: Iterable[str], entered: Iterable[str] = ()) -> Iterator[Path]:
        """The files of these scripts and modules. The launcher may be run from its own folder or from one above."""
        folders = [folder for folder in launcher.parents if folder.is_relative_to(self.root)]
        folders += [folder / each.lstrip("/") for each in entered for folder in folders]
        for name in targets:
            if name.endswith((".py", ".sh")):
                # The start of a path may be a variable, or a folder of another machine.
                parts = name.split("/")
                places = (folder.joinpath(*parts[start:]) for start in range(len(parts)) for folder in folders)
                yield from [Path(os.path.abspath(place)) for place in places if os.path.isfile(place)][:1]
            else:
                yield from self.resolve(f"{name}.__main__", launcher)[0]

    def defines(self, file: Path, name: str) -> bool:
        """Whether a module may define this name in Python. Only a package can also hold a compiled one."""
        if file.name != "__init__.py":
            return True
        definition = rf"(def|class) {name}\b|\b{name}(, \w+)*\s*[=:]"
        definition += rf"|from \.*\w[\w.]* import (\([^)]*|[^\n]*)(\b{name}\b(?! as)|\*)"
        return bool(re.search(definition.encode(), file.read_bytes()))
