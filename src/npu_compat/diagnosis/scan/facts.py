"""What reading one file gives. It is judged only after all the files are read, since much depends on the others."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from npu_compat.diagnosis.scan.conditions import Guard, Machine
from npu_compat.diagnosis.scan.incompatibilities import Incompatibility


class Code(NamedTuple):
    """A scope is "" for a module's top level, or a name such as "train", "Model" or "Model.forward".

    "__main__" is the main block, and "*" is whatever a caller may look up in the module by a computed name.
    """

    file: Path
    scope: str = ""


class Hit(NamedTuple):
    line: int
    incompatibility: Incompatibility
    guarded: bool = False
    is_use: bool = False  # True in code that runs; False in a requirement or in a kernel's source.
    scope: str = ""  # The function, class or method that holds it.
    guard: Guard = Guard()
    origin: Code | None = None  # A name of another module. The hit is real only if that module lacks the name.


class Flag(NamedTuple):
    """An option of the command line."""

    spellings: list[str]
    default: ast.expr
    when_given: bool | None  # None if the option takes a value.


@dataclass
class ModuleFacts:
    scopes: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # Each global is a scope too, for the names that it refers to.
    # Each scope's modules that it imports or starts, and the names that it uses.
    imports: dict[str, set[tuple[Code, Guard]]] = field(default_factory=lambda: defaultdict(set))
    names: dict[str, set[tuple[str, Guard]]] = field(default_factory=lambda: defaultdict(set))
    registered: set[str] = field(default_factory=set)  # A decorator may hand these scopes to a caller that we miss.
    borrowed: dict[str, Code] = field(default_factory=dict)  # Each name that comes from the project, and its origin.
    # The names that a caught import leaves unset, None or False.
    absent: dict[str, Incompatibility] = field(default_factory=dict)
    # What each variable, attribute or parameter is set to, and what calls pass by keyword or at a place like "f#0".
    values: dict[str, list[ast.expr]] = field(default_factory=lambda: defaultdict(list))
    passed: dict[str, list[ast.expr]] = field(default_factory=lambda: defaultdict(list))
    parameters: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # Their places, as in `passed`.
    flags: dict[str, list[Flag]] = field(default_factory=lambda: defaultdict(list))
    is_script: bool = False
    machine: Machine = field(default_factory=Machine)

    @functools.cached_property
    def members(self) -> dict[str, list[str]]:
        """The scopes directly inside the module, under "", and inside each class. It is for a module that is read."""
        members = defaultdict(list)
        for scope in self.scopes | self.variables - {""}:
            members[scope.rpartition(".")[0]].append(scope)
        return members

    def imported_files(self) -> set[Path]:
        return {code.file for imports in self.imports.values() for code, _ in imports}
