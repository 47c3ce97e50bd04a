"""Decides which code a job is sure to reach, also through other functions and files.

Each module has *scopes*: its own top level, each function, each class and each method. An import leads to a module,
and a name leads to the scopes of that name in the modules that have been imported. A kernel module often imports
Triton plainly, while its callers catch the failure or ask for an option first, so each step has its guard.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from npu_compat.diagnosis.scan.conditions import Guard
from npu_compat.diagnosis.scan.facts import Code, Hit, ModuleFacts
from npu_compat.diagnosis.scan.options import Options

# Python, torch, Lightning and transformers' Trainer call these methods, so the project need not name them.
_CALLED_UNNAMED = re.compile(
    r"forward|backward|__(?!main|getattr)\w+__|on_\w+_(begin|start|end)|(training|validation)_step|compute_loss"
    r"|(configure|create)_optimizers?|(get_)?train_dataloader|prepare_data|configure_model"
)


def _name_of(scope: str) -> str:
    """A method is named with its dot, so that `x.exp()` does not lead to a function called exp."""
    return scope[max(scope.rfind("."), 0) :]


class _Walk:
    """The code that is reached from some starting points, by the steps whose guards pass a test."""

    def __init__(self, modules: dict[Path, ModuleFacts], passes: Callable[[Path, Guard], bool]) -> None:
        self._modules, self._passes = modules, passes
        self._named: set[str] = set()
        self._originals: dict[str, set[str]] = defaultdict(set)
        for alias, original in (pair for facts in modules.values() for pair in facts.borrowed.items()):
            self._originals[alias].add(original.scope)
        self._waiting_for: dict[str, list[Code]] = defaultdict(list)
        self._next: list[Code] = []
        self.reached: set[Code] = set()

    def follow(self, starts: Iterable[Code] = (), names: Iterable[str] = ()) -> _Walk:
        self._next += starts
        for name in names:
            self._mention(name)
        while self._next:
            code = self._next.pop()
            if code not in self.reached and code.file in self._modules:
                self.reached.add(code)
                self._visit(code, self._modules[code.file])
        return self

    def _mention(self, name: str) -> None:
        self._named.add(name)
        self._next += self._waiting_for.pop(name, ())
        for original in self._originals.pop(name, ()):
            self._mention(original)

    def _unnamed(self, file: Path) -> set[str]:
        """The functions and classes of a module that its own code does not use."""
        facts = self._modules[file]
        used = {name for names in facts.names.values() for name, _ in names}
        return {scope for scope in facts.scopes - used if "." not in scope and not scope.startswith("_")}

    def _visit(self, code: Code, facts: ModuleFacts) -> None:
        if code.scope == "*":
            self._next += (Code(code.file, scope) for scope in self._unnamed(code.file))
        for scope in facts.members.get(code.scope, ()):
            name = _name_of(scope)
            is_called = name in self._named or _CALLED_UNNAMED.fullmatch(name.lstrip("."))
            waiting = self._next if is_called else self._waiting_for[name]
            waiting.append(Code(code.file, scope))
        self._next += (each for each, guard in facts.imports.get(code.scope, ()) if self._passes(code.file, guard))
        for name, guard in facts.names.get(code.scope, ()):
            if self._passes(code.file, guard):
                self._mention(name)


class Reach:
    def __init__(
        self, modules: dict[Path, ModuleFacts], entry_points: list[Path], is_library: bool, given: Mapping[str, str]
    ) -> None:
        self._modules = modules
        self._options = Options(modules, entry_points, given)
        # A function that wraps a kernel of its own name is not its own caller.
        mentions = (each for facts in modules.values() for each in facts.names.items())
        named = {name for scope, names in mentions for name, _ in names if name != scope}

        def called_from_outside(file: Path) -> set[str]:
            """What the project defines and never names is there for a framework or a user to call."""
            facts = modules[file]
            return facts.registered | {
                scope for scope in facts.scopes | facts.variables if _name_of(scope) not in named
            }

        self._starts = [Code(file, scope) for file in entry_points for scope in ("", *called_from_outside(file))]
        public = (scope for file in modules for scope in called_from_outside(file)) if is_library else ()
        self._public_names = set(map(_name_of, public))
        self._possible = self._walk(lambda file, guard: True)
        self._unguarded = functools.cache(lambda error: self._walk(lambda file, guard: not guard.handles(error)))
        self._certain = functools.cache(self._certain_code)

    def _walk(self, passes: Callable[[Path, Guard], bool]) -> set[Code]:
        """A decorated definition counts as called once its module is imported."""
        walk = _Walk(self._modules, passes).follow(self._starts, self._public_names)
        while more := self._registered_in(walk.reached) - walk.reached:
            walk.follow(more)
        return walk.reached

    def _registered_in(self, reached: set[Code]) -> set[Code]:
        return {Code(file, each) for file, scope in reached if not scope for each in self._modules[file].registered}

    def _certain_code(self, error: str) -> set[Code]:
        def is_certain(file: Path, guard: Guard) -> bool:
            return not guard.handles(error) and self._options.lead_into(file, guard)

        walk = _Walk(self._modules, is_certain).follow(self._starts, self._public_names)
        # The layer itself sends a job into a CUDA branch, so one counts wherever an imported module may run it.
        imported = {code.file for code in walk.reached}
        for file, scope in self._unguarded(error):
            names = self._modules[file].names.get(scope, ()) if file in imported else ()
            walk.follow(names=[name for name, guard in names if guard.is_cuda_branch and is_certain(file, guard)])
        return walk.reached

    def why_optional(self, file: Path, hit: Hit) -> str | None:
        """Why a job may run in spite of this use of CUDA, or None if it cannot."""
        code, guard = Code(file, hit.scope), hit.guard
        if code not in self._possible:
            return "not reached"
        if code not in self._unguarded(guard.raises):
            return "guarded by its callers"
        certain = self._certain(guard.raises)
        is_certain = code in certain or (guard.is_cuda_branch and Code(file) in certain)
        return None if is_certain and self._options.lead_into(file, guard) else "behind a condition"
