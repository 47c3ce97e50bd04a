"""Decides whether the project has a fallback for an incompatibility, also in another function or file.

A kernel module often imports Triton plainly, while its callers catch the failure. So the modules and top-level
functions form a graph of references. Code has a fallback if each path to it from a starting point passes a guard.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import NamedTuple

from npu_compat.diagnosis.scan.guards import Guard
from npu_compat.diagnosis.scan.incompatibilities import Hit

_MAX_PACKAGE_DEPTH = 32
_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|conftest\.py$)|_test\.py$")


class Reference(NamedTuple):
    function: str  # The top-level function that holds the reference, or "" for the rest of the module.
    target: str  # A name that is read, or a dotted name that is imported.
    guard: Guard


class ModuleFacts(NamedTuple):
    functions: set[str]
    imports: set[Reference]
    names: set[Reference]
    is_script: bool


class _Code(NamedTuple):
    file: str
    function: str = ""


_Edges = dict[_Code, list[tuple[_Code, Guard]]]


def is_test(file: str) -> bool:
    return bool(_TEST_FILE.search(file))


def _reached(starts: Iterable[_Code], edges: _Edges, passes: Callable[[Guard], bool]) -> set[_Code]:
    reached = set(waiting := list(starts))
    while waiting:
        for target, guard in edges.get(waiting.pop(), ()):
            if target not in reached and passes(guard):
                reached.add(target)
                waiting.append(target)
    return reached


class ReferenceGraph:
    def __init__(self, modules: dict[str, ModuleFacts]) -> None:
        # A test calls a kernel directly, which says nothing of a job.
        modules = {file: facts for file, facts in modules.items() if not is_test(file)}
        self._edges: _Edges = defaultdict(list)
        self._link_imports(modules)
        self._link_functions(modules)
        imported = {target for edges in self._edges.values() for target, _ in edges}
        self._starts = [
            _Code(file) for file, facts in modules.items() if facts.is_script or _Code(file) not in imported
        ]
        self._reachable = _reached(self._starts, self._edges, lambda guard: True)
        self._unguarded = functools.cache(
            lambda error: _reached(self._starts, self._edges, lambda guard: not guard.handles(error))
        )

    def _link_imports(self, modules: dict[str, ModuleFacts]) -> None:
        """sys.path is unknown, so an absolute import leads to each file whose path ends in that name."""
        files_by_name = defaultdict(list)
        for file in modules:
            parts = PurePath(file).with_suffix("").parts
            parts = parts[:-1] if parts[-1] == "__init__" else parts
            for start in range(len(parts)):
                files_by_name[parts[start:]].append(file)
            files_by_name[("/", *parts)].append(file)
        for file, facts in modules.items():
            for function, target, guard in facts.imports:
                level, folders = len(target) - len(target.lstrip(".")), PurePath(file).parent.parts
                base = ("/", *folders[: max(len(folders) - level + 1, 0)]) if level else ()
                parts = tuple(target.lstrip(".").split(".")[:_MAX_PACKAGE_DEPTH])
                # Importing a.b.c also runs a and a.b.
                for end in range(1, len(parts) + 1):
                    for other in files_by_name.get(base + parts[:end], ()):
                        if other != file and not _is_own_package(other, file):
                            self._edges[_Code(file, function)].append((_Code(other), guard))

    def _link_functions(self, modules: dict[str, ModuleFacts]) -> None:
        """A name leads to each top-level function of that name, through one node that has no file."""
        defined = {function for facts in modules.values() for function in facts.functions}
        used = set()
        for file, facts in modules.items():
            for function, name, guard in facts.names:
                if name in defined and name != function:
                    used.add(name)
                    self._edges[_Code(file, function)].append((_Code("", name), guard))
        for file, facts in modules.items():
            for function in facts.functions:
                # A function that the project never names is there for its users to call.
                caller = _Code("", function) if function in used else _Code(file)
                self._edges[caller].append((_Code(file, function), Guard()))

    def guards(self, file: str, hit: Hit) -> bool:
        places = {_Code(file), _Code(file, hit.function)}
        return any(place in self._reachable and place not in self._unguarded(hit.raises) for place in places)


def _is_own_package(other: str, file: str) -> bool:
    return PurePath(other).name == "__init__.py" and PurePath(file).is_relative_to(PurePath(other).parent)
