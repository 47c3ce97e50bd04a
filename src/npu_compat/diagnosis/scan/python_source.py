"""Reads the statements of Python source, and works out the guard of each."""

from __future__ import annotations

import ast
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

from npu_compat.diagnosis.scan import incompatibilities, options
from npu_compat.diagnosis.scan.conditions import Guard, exception_from, fills_a_cache, only_reports
from npu_compat.diagnosis.scan.expressions import REGISTERS, ExpressionReader
from npu_compat.diagnosis.scan.facts import Hit
from npu_compat.standins.table import STAND_INS

# These describe an operator to torch, and run only if the operator does.
_DESCRIBES_AN_OPERATOR = re.compile(r"register_(fake|autograd|kernel|vmap|sharding|flop)")
_COPIES_A_HEADING = re.compile(r"[\w.]*(wraps|signature|doc\w*)\(")  # It does not call the function that it names.
_IS_MAIN = re.compile(r"(==|in) \W*__main__|__main__' ==")
_LOADS_LAZILY = re.compile(r"^def __getattr__\(|LazyModule\(", re.MULTILINE)
_ALWAYS_THERE = {"torch", *sys.stdlib_module_names, *STAND_INS}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Bad escapes in the user's strings are not our business.
        return ast.parse(source)


def _flags_of(node: ast.Try) -> Iterator[str]:
    """The variables that tell whether a try block succeeded, such as HAS_CUPY."""
    for block, marks in (node.body + node.orelse, (True,)), *((each.body, (False, None)) for each in node.handlers):
        for each in block:
            if isinstance(each, ast.Assign) and any(getattr(each.value, "value", 0) is mark for mark in marks):
                yield from (target.id for target in each.targets if isinstance(target, ast.Name))


def _leaves_quietly(statement: ast.stmt) -> bool:
    is_exit = isinstance(statement, ast.Expr) and re.fullmatch(r"(sys\.)?exit\(0?\)", ast.unparse(statement))
    return bool(is_exit) or isinstance(statement, ast.Return | ast.Continue)


def _functions_called_in(nodes: Sequence[ast.AST]) -> list[ast.expr]:
    return [each.func for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]


def _is_a_job(function: ast.expr) -> bool:
    return options.last_name(function) in ("main", "train", "fit")


class Reader(ExpressionReader):
    """Reads one module, or the cells of one notebook, which share their imports."""

    def read(self, tree: ast.Module) -> list[Hit]:
        self._hits, self._tree = [], tree
        self._handled: set[Hit] = set()  # An inner try block has caught these, so an outer one does not see them.
        self._block(tree.body, Guard())
        return self._hits

    def _bind(self, name: str) -> None:
        """The name gets a value, which is a fallback if its import failed."""
        self.facts.absent.pop(name, None)
        self.facts.borrowed.pop(name, None)
        self._tried.pop(name, None)

    def _demands(self, test: ast.expr, outcome: bool, guard: Guard) -> None:
        """Notes a test that ends the job when it comes out as `outcome`, such as `assert HAS_CUPY`."""
        if isinstance(test, ast.UnaryOp):
            self._demands(test.operand, not outcome, guard)
        elif isinstance(test, ast.BoolOp):
            needs_all = isinstance(test.op, ast.And) == outcome
            for part in test.values:
                others = [each for each in test.values if each is not part and needs_all]
                inner = guard.checking(ast.BoolOp(test.op, others), outcome, self._machine) if others else guard
                self._demands(part, outcome, inner)
        elif isinstance(test, ast.Compare) and getattr(test.comparators[0], "value", True) in (None, False):
            self._demands(test.left, outcome != isinstance(test.ops[0], ast.Is | ast.Eq), guard)
        elif isinstance(test, ast.Name | ast.Attribute) and not outcome and not guard.never_runs:
            self._needs(test, guard)
        elif isinstance(test, ast.Call) and not outcome and options.last_name(test.func) == "find_spec":
            for name in (each.value for each in test.args[:1] if isinstance(each, ast.Constant)):
                _, found = self._follow(str(name), guard, is_module=True)
                if found:
                    self._add(test, found, guard)

    def _block(self, statements: list[ast.stmt], guard: Guard) -> None:
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement, guard)
            elif isinstance(statement, _Definition):
                self._definition(statement, guard)
            elif isinstance(statement, ast.If) and not self._scope and _IS_MAIN.search(ast.unparse(statement.test)):
                self._main_block(statement, guard)
            elif isinstance(statement, ast.Try):
                self._try(statement, guard, is_last=statement is statements[-1])
            elif isinstance(statement, ast.Assign) and not (self._scope or self.facts.is_script):
                self._global(statement, guard)
            else:
                self._statement(statement, guard)
            if isinstance(statement, ast.If) and _leaves_quietly(statement.body[-1]):
                rest = guard.checking(statement.test, False, self._machine)
                # A loop that skips some of its items still runs its body for the others.
                if rest.never_runs or not isinstance(statement.body[-1], ast.Continue):
                    guard = rest

    def _main_block(self, node: ast.If, guard: Guard) -> None:
        """It runs only in an entry point, like a function that nothing calls."""
        self.facts.is_script = True
        self._scope, self._is_in_function = "__main__", True
        self.facts.scopes.add(self._scope)
        self._block(node.body, guard)
        self._scope, self._is_in_function = "", False
        self._block(node.orelse, guard)

    def _definition(self, node: _Definition, guard: Guard) -> None:
        outer = self._scope, self._is_in_function
        if not exception_from(node.body):  # A stub that only raises is no fallback.
            self._bind(node.name)
        decorators = [each for each in node.decorator_list if not _DESCRIBES_AN_OPERATOR.search(ast.unparse(each))]
        self._expressions([each for each in decorators if not _COPIES_A_HEADING.match(ast.unparse(each))], guard)
        if not self._is_in_function and "." not in self._scope:
            self._scope = f"{self._scope}.{node.name}".lstrip(".")
            self.facts.scopes.add(self._scope)
            if any(REGISTERS.search(ast.unparse(decorator)) for decorator in decorators):
                self.facts.registered.add(self._scope)
        if not isinstance(node, ast.ClassDef):
            # A function runs after the try block around it has ended.
            guard, self._is_in_function = Guard(guard.never_runs, guard.tests, guard.is_choice), True
            function = self._scope.partition(".")[0] if node.name == "__init__" else node.name
            options.note_parameters(self.facts, function, node.args)
        for decorator in node.decorator_list:
            if self._full_name(getattr(decorator, "func", decorator)) == "triton.jit":
                self._add(
                    decorator, incompatibilities.TRITON_KERNEL, guard._replace(raises=self._raised_without_triton())
                )
        heading = node.bases if isinstance(node, ast.ClassDef) else [*node.args.defaults, *node.args.kw_defaults]
        self._expressions(list(heading), guard)
        absent = dict(self.facts.absent)  # A parameter or a local variable hides such a name only in here.
        for parameter in () if isinstance(node, ast.ClassDef) else node.args.args:
            self.facts.absent.pop(parameter.arg, None)
        for base in getattr(node, "bases", ()):
            self._needs(base, guard._replace(raises="TypeError"))
        self._block(node.body, guard)
        if not any(isinstance(each, ast.Global) for each in node.body):
            self.facts.absent.update(absent)
        self._scope, self._is_in_function = outer

    def _global(self, node: ast.Assign, guard: Guard) -> None:
        """What a global only refers to, such as the classes in a layer's spec, runs if the global is used."""
        before, self.facts.names[""] = self.facts.names[""], set()
        self._statement(node, guard)
        used, self.facts.names[""] = self.facts.names[""], before
        calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
        called = {self._original(part) for function in calls for part in ast.walk(function)}
        variable = getattr(node.targets[0], "id", "")
        for name, inner in used:
            self.facts.names["" if name.lstrip(".") in called else variable].add((name, inner))
        self.facts.variables.add(variable)

    def _raised_without_triton(self) -> str:
        """A kernel is never reached without Triton: the import before it fails first."""
        imports = (hit.guard.raises for hit in self._hits if hit.incompatibility is incompatibilities.TRITON)
        return next(imports, "ImportError")

    def _wraps_the_job(self, node: ast.Try, is_last: bool) -> bool:
        """Whether the work is lost when this try block fails, so that its handlers protect nothing."""
        is_in_main = self._scope.endswith(("main", "main__")) or not self._scope
        if not is_in_main or any(isinstance(each, ast.Import | ast.ImportFrom) for each in node.body):
            return False
        calls = _functions_called_in(node.body)
        if any(map(_is_a_job, calls)):  # A handler may log, wait or tell someone. Only another job is a fallback.
            return not any(map(_is_a_job, _functions_called_in(node.handlers)))
        own = {*self.facts.scopes, *self.facts.borrowed} if is_last else ()
        return any(getattr(each, "id", "") in own for each in calls) and all(map(only_reports, node.handlers))

    def _try(self, node: ast.Try, guard: Guard, is_last: bool) -> None:
        first_hit, tried_before = len(self._hits), set(self._tried)
        self._block(node.body, guard if self._wraps_the_job(node, is_last) else guard.handling(node.handlers))
        failures = [hit for hit in self._hits[first_hit:] if not hit.origin and hit.guard.tests == guard.tests]
        failures = [hit for hit in failures if hit not in self._handled]
        self._handled.update(hit for hit in failures if Guard().handling(node.handlers).handles(hit.guard.raises))
        found = next((hit.incompatibility for hit in failures if hit.guarded and not hit.guard.never_runs), None)
        found = None if found is incompatibilities.UNFOLLOWED else found
        tried = [file for name, file in self._tried.items() if name not in tried_before]
        for name in _flags_of(node):
            self.facts.absent.update({name: found} if found else {})
            self._tried.update({name: tried[-1]} if tried else {})
        self._block(
            node.orelse,
            guard._replace(never_runs=guard.never_runs or bool(found), is_choice=guard.is_choice or bool(tried)),
        )
        # Where an import may fail or succeed, both its handler and its else block count.
        imports = [each for each in node.body if isinstance(each, ast.Import | ast.ImportFrom)]
        may_fail = any(re.split(r"[ .]", ast.unparse(each))[1] not in _ALWAYS_THERE for each in imports)
        for handler in node.handlers:
            self._block(handler.body, guard if failures or may_fail else guard._replace(is_choice=True))
        self._block(node.finalbody, guard)

    def _statement(self, node: ast.stmt, guard: Guard) -> None:
        inner = dict.fromkeys(("body", "orelse", "finalbody"), guard)
        if isinstance(node, ast.If):
            inner["body"] = guard if fills_a_cache(node) else guard.checking(node.test, True, self._machine)
            inner["orelse"] = guard.checking(node.test, False, self._machine)
            if self._lists_lazy_imports(node):
                inner["body"] = guard._replace(is_choice=True)
            for block, outcome in (node.body, True), (node.orelse, False):
                if error := exception_from(block):
                    self._demands(node.test, outcome, guard._replace(raises=error))
        elif isinstance(node, ast.Assert):
            self._demands(node.test, False, guard._replace(raises="AssertionError"))
        elif isinstance(node, ast.With):
            for item in node.items:
                inner["body"] = inner["body"].within(item.context_expr)
        elif isinstance(node, ast.For):
            self._loop_variables.update(map(options.last_name, ast.walk(node.target)))
            options.note_value(self.facts, node.target, ast.Starred(node.iter))
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            if (
                isinstance(node.value, ast.Name)
                and node.value.id in self._imported
                and node.value.id in self.facts.absent
            ):
                self._needs(node.value, guard._replace(is_choice=True))  # It may be tested before it is called.
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                options.note_value(self.facts, target, ast.Starred(node.value) if hasattr(node, "op") else node.value)
                for part in () if isinstance(node.value, ast.Constant) else ast.walk(target):
                    self._bind(getattr(part, "id", ""))
        for field, value in ast.iter_fields(node):
            if field in ("handlers", "cases"):
                for clause in value:
                    self._block(clause.body, self._guard_of_clause(node, clause, guard))
            elif field in inner:
                self._block(value, inner[field])
            elif field != "annotation":
                self._expressions(value if isinstance(value, list) else [value], guard)

    def _lists_lazy_imports(self, node: ast.If) -> bool:
        """A lazy package shows a type checker the imports that it makes when a name is first used."""
        is_for_types = self._file.stem == "__init__" and options.last_name(node.test) == "TYPE_CHECKING"
        return is_for_types and bool(_LOADS_LAZILY.search(ast.unparse(self._tree)))

    def _guard_of_clause(self, node: ast.stmt, clause: ast.AST, guard: Guard) -> Guard:
        pattern = getattr(clause, "pattern", None)
        if isinstance(node, ast.Match) and isinstance(pattern, ast.MatchValue):
            return guard.checking(ast.Compare(node.subject, [ast.Eq()], [pattern.value]), True, self._machine)
        return guard._replace(is_choice=True)

    def _import(self, node: ast.Import | ast.ImportFrom, guard: Guard) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                dotted, top = alias.name, alias.name.partition(".")[0]
                name, meaning = (alias.asname, dotted) if alias.asname else (top, top)
            else:
                dotted = "." * node.level + ".".join(filter(None, [node.module, alias.name]))
                name, meaning = alias.asname or alias.name, dotted
            own, found = self._follow(dotted, guard, is_module=isinstance(node, ast.Import))
            is_own = own or found is incompatibilities.CUDA_EXTENSION
            self._imported[name] = f".{meaning}" if is_own and incompatibilities.fails_at_import(dotted) else meaning
            self._bind(name)
            self._own_modules.update([name] if own and not own.scope else [])
            if own and guard.caught:
                self._tried[name] = own.file
            if own and meaning == dotted:
                self.facts.borrowed[name] = own
            for exported in self._project.exported_by(own.file) if own and name == "*" else ():
                self._follow(dotted[:-1] + exported, guard, is_module=False)
            if found and incompatibilities.fails_at_import(dotted):
                self._add(node, found, guard)
                if guard.caught:
                    self.facts.absent[name] = found
            elif found and alias.name == "*":
                self._add(node, found, guard)
