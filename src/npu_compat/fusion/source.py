"""The syntax tree of a function, where it can be proven to be the source of the code that runs."""

from __future__ import annotations
import __future__

import ast
import copy
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType

from npu_compat.fusion.stubs import Parameters, inner_codes


class Source:
    """One function's definition. A lambda appears as a ``def`` that returns its body."""

    def __init__(self, code: CodeType, definition: ast.FunctionDef | ast.Lambda, imported: list[str]) -> None:
        self._code, self._imported = code, imported
        self.is_current = self._compiled(definition) == code
        body = definition.body
        self.body: list[ast.stmt] = body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]

    def recompiled(self, more_parameters: list[str]) -> CodeType:
        """The code of `body` as it is now. It takes the flat arguments of a stub, and then the further ones."""
        parameters = ", ".join([*Parameters.of(self._code).flat, *more_parameters])
        [definition] = ast.parse(f"def function({parameters}): pass").body
        assert isinstance(definition, ast.FunctionDef)
        ast.increment_lineno(definition, self._code.co_firstlineno - 1)
        definition.body = self.body
        code = self._compiled(ast.fix_missing_locations(definition), keeps_flags=True)
        assert code.co_freevars == self._code.co_freevars
        return code.replace(co_name=self._code.co_name)

    def _compiled(self, definition: ast.FunctionDef | ast.Lambda, keeps_flags: bool = False) -> CodeType:
        """Compiles the definition in surroundings that give it the same closure and the same kind of method calls."""
        imports = "".join(f"import {name}\n" for name in self._imported)
        module = ast.parse(f"{imports}def enclosing({', '.join(self._code.co_freevars)}): pass")
        statement = (
            ast.copy_location(ast.Expr(definition), definition) if type(definition) is ast.Lambda else definition
        )
        module.body[-1].body = [statement]  # type: ignore[attr-defined]
        flags = self._code.co_flags & __future__.annotations.compiler_flag
        [enclosing] = inner_codes(compile(module, self._code.co_filename, "exec", flags, dont_inherit=True))
        code = inner_codes(enclosing)[-1]
        return code if keeps_flags else code.replace(co_flags=self._code.co_flags)


def source_of(function: FunctionType) -> Source | None:
    """None if the file is missing or has changed since the import, or if some tool has rewritten the function."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The compiler's warnings about this file were given at its import.
        return _source_of(function)


def _source_of(function: FunctionType) -> Source | None:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and _first_line(node) == code.co_firstlineno:
            # Python calls a method of an imported name in another way, but a notebook compiles each statement alone.
            for imported in (sorted(set(_imported_names(tree))), []):
                source = Source(code, copy.deepcopy(node), imported)
                if source.is_current:
                    return source
    return None


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _imported_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.alias) and child.name != "*":
            yield child.asname or child.name.partition(".")[0]
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _imported_names(child)
