"""Finds incompatibilities in Python source."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from npu_compat.diagnosis.scan import incompatibilities, scripts
from npu_compat.diagnosis.scan.conditions import Guard, fills_a_cache
from npu_compat.diagnosis.scan.incompatibilities import Hit, Incompatibility
from npu_compat.diagnosis.scan.project import Project
from npu_compat.diagnosis.scan.reach import ModuleFacts

_COMPILERS = ("torch.utils.cpp_extension.load", "torch.utils.cpp_extension.load_inline")
_CUDA_SOURCES = re.compile(r"\.cu['\"]|cuda_sources=(?!None|\[\])|with_cuda=True|extra_cuda_cflags=")
_CUDA_LIBRARY = re.compile(r"lib(cuda|cudart|cublas|cudnn|nccl|nvidia-ml|nvrtc)\.so")
_IS_MAIN = re.compile(r"(==|in) \W*__main__|__main__' ==")
_SHELL_CALLS = ("os.system", "os.popen", "subprocess.")
# These packages import well, so a handler for ImportError does not catch their failure.
_RAISED = {"pynvml": "NVMLError", "torch": "RuntimeError"}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Bad escapes in the user's strings are not our business.
        return ast.parse(source)


def _root_of(node: ast.AST) -> ast.AST:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node


def _is_switched_off(keyword: ast.keyword) -> bool:
    return keyword.arg == "enabled" and isinstance(keyword.value, ast.Constant) and not keyword.value.value


class Reader:
    """Reads one module, or the cells of one notebook, which share their imports."""

    def __init__(self, project: Project, file: Path) -> None:
        self._project, self._file = project, file
        self._sees_cuda = project.sees_cuda(file)
        self._imported: dict[str, str] = {}
        self._unbound: dict[str, Incompatibility] = {}  # The names whose import fails without stopping the job.
        self._hits: list[Hit] = []
        self._scope = ""
        self._is_in_function = False
        self._tree = ast.Module([], [])
        self.facts = ModuleFacts()

    def read(self, tree: ast.Module) -> list[Hit]:
        self._hits, self._tree = [], tree
        self._block(tree.body, Guard())
        return self._hits

    def _add(
        self, node: ast.stmt | ast.expr | ast.keyword, found: Incompatibility | None, guard: Guard, is_use: bool = True
    ) -> None:
        if found:
            scope = self._scope if self._is_in_function else ""  # The body of a class runs at import.
            self._hits.append(Hit(node.lineno, found, guard.handles(guard.raises), is_use, scope, guard))

    def _block(self, statements: Iterable[ast.stmt], guard: Guard) -> None:
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement, guard)
            elif isinstance(statement, _Definition):
                self._definition(statement, guard)
            elif isinstance(statement, ast.If) and not self._scope and _IS_MAIN.search(ast.unparse(statement.test)):
                self._main_block(statement, guard)
            else:
                self._statement(statement, guard)
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return | ast.Continue):
                rest = guard.checking(statement.test, False, self._sees_cuda)
                # A loop that skips some of its items still runs its body for the others.
                if rest.never_runs or isinstance(statement.body[-1], ast.Return):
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
        self._unbound.pop(node.name, None)
        self._expressions(list(node.decorator_list), guard)
        if not self._is_in_function and "." not in self._scope:
            self._scope = f"{self._scope}.{node.name}".lstrip(".")
            self.facts.scopes.add(self._scope)
            if any("regist" in ast.unparse(decorator) for decorator in node.decorator_list):
                self.facts.registered.add(self._scope)
        if not isinstance(node, ast.ClassDef):
            # A function runs after the try block around it has ended.
            guard, self._is_in_function = Guard(guard.never_runs, guard.is_conditional), True
        for decorator in node.decorator_list:
            if self._full_name(getattr(decorator, "func", decorator)) == "triton.jit":
                self._add(
                    decorator, incompatibilities.TRITON_KERNEL, guard._replace(raises=self._raised_without_triton())
                )
        heading = node.bases if isinstance(node, ast.ClassDef) else [*node.args.defaults, *node.args.kw_defaults]
        self._expressions(list(heading), guard)
        self._block(node.body, guard)
        self._scope, self._is_in_function = outer

    def _raised_without_triton(self) -> str:
        """A kernel is never reached without Triton: the import before it fails first."""
        imports = (hit.guard.raises for hit in self._hits if hit.incompatibility is incompatibilities.TRITON)
        return next(imports, "ImportError")

    def _statement(self, node: ast.stmt, guard: Guard) -> None:
        inner = dict.fromkeys(("body", "orelse", "finalbody", "handlers"), guard)
        inner["cases"] = guard._replace(is_conditional=True)
        first_hit = len(self._hits)
        if isinstance(node, ast.If):
            inner["body"] = guard if fills_a_cache(node) else guard.checking(node.test, True, self._sees_cuda)
            inner["orelse"] = guard.checking(node.test, False, self._sees_cuda)
        elif isinstance(node, ast.With):
            for item in node.items:
                inner["body"] = inner["body"].within(item.context_expr)
        elif handlers := getattr(node, "handlers", None):
            inner["body"] = guard.handling(handlers)
            inner["orelse"] = guard._replace(never_runs=inner["body"].handles("ImportError"))
        elif isinstance(node, ast.Assign) and not isinstance(node.value, ast.Constant):
            for part in (part for target in node.targets for part in ast.walk(target)):
                self._unbound.pop(getattr(part, "id", ""), None)  # The name gets a fallback.
        for field, value in ast.iter_fields(node):
            if field == "handlers" and len(self._hits) == first_hit:  # The try block holds nothing that must fail.
                inner[field] = guard._replace(is_conditional=True)
            if field in ("handlers", "cases"):
                for clause in value:
                    self._block(clause.body, inner[field])
            elif field in inner:
                self._block(value, inner[field])
            elif field != "annotation":
                self._expressions(value if isinstance(value, list) else [value], guard)

    def _import(self, node: ast.Import | ast.ImportFrom, guard: Guard) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                dotted, top = alias.name, alias.name.partition(".")[0]
                name, meaning = (alias.asname, dotted) if alias.asname else (top, top)
            else:
                dotted = "." * node.level + ".".join(filter(None, [node.module, alias.name]))
                name, meaning = alias.asname or alias.name, dotted
            is_own, found = self._follow(dotted, guard, is_module=isinstance(node, ast.Import))
            self._imported[name] = f".{meaning}" if is_own and incompatibilities.fails_at_import(dotted) else meaning
            self._unbound.pop(name, None)
            if is_own and alias.asname:
                self.facts.aliases.add((name, dotted.rpartition(".")[2]))
            if found and incompatibilities.fails_at_import(dotted):
                self._add(node, found, guard)
                if guard.caught:
                    self._unbound[name] = found
            elif found and alias.name == "*":
                self._add(node, found, guard)

    def _follow(self, dotted: str, guard: Guard, is_module: bool) -> tuple[bool, Incompatibility | None]:
        """Records an import. Returns whether it names the project's own code, and what is wrong with it."""
        # A folder such as ops/triton must not hide the real package on the strength of a guess about sys.path.
        guesses = not incompatibilities.of_name(dotted)
        files, rest = self._project.resolve(dotted, self._file, self.facts.is_script, guesses)
        self.facts.imports[self._scope].update((file, guard) for file in files)
        if rest and {dotted, dotted.rpartition(".")[0]} & self._project.extensions:
            return True, incompatibilities.CUDA_EXTENSION
        if not files and not dotted.startswith("."):
            is_compiled = incompatibilities.names_an_extension(dotted, is_module)
            return False, incompatibilities.of_name(dotted) or (
                incompatibilities.CUDA_EXTENSION if is_compiled else None
            )
        is_compiled = bool(rest) and incompatibilities.is_extension_name(rest[0])
        if is_compiled and not (files and self._project.defines(files[-1], rest[0])):
            return True, incompatibilities.CUDA_EXTENSION
        return True, None

    def _full_name(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            owner = self._full_name(node.value)
            return f"{owner}.{node.attr}" if owner else ""
        return self._imported.get(node.id, "torch" if node.id == "torch" else "") if isinstance(node, ast.Name) else ""

    def _expressions(self, roots: list[object], guard: Guard) -> None:
        # This loop replaces recursion, because generated code nests deeper than Python's stack.
        waiting = [(root, guard) for root in roots if isinstance(root, ast.AST)]
        while waiting:
            node, guard = waiting.pop()
            if isinstance(node, ast.Name | ast.Attribute):
                self._name(node, guard)
                root = _root_of(node)
                waiting += [] if isinstance(root, ast.Name) else [(root, guard)]
            elif isinstance(node, ast.IfExp):
                waiting.append((node.test, guard))
                waiting.append((node.body, guard.checking(node.test, True, self._sees_cuda)))
                waiting.append((node.orelse, guard.checking(node.test, False, self._sees_cuda)))
            elif isinstance(node, ast.Dict | ast.Set):  # Each call in it runs, but a bare name is only a choice.
                choice = guard._replace(is_conditional=True)
                waiting += (
                    (each, guard if isinstance(each, ast.Call) else choice) for each in ast.iter_child_nodes(node)
                )
            elif isinstance(node, ast.Call) and any(map(_is_switched_off, node.keywords)):
                continue
            elif not isinstance(node, ast.Compare) or any(isinstance(part, ast.Call) for part in ast.walk(node)):
                if isinstance(node, ast.Call):
                    self._call(node, guard)
                elif isinstance(node, ast.BoolOp) and isinstance(
                    node.op, ast.And
                ):  # A test decides whether the rest run.
                    guard = guard._replace(is_conditional=True)
                waiting.extend((child, guard) for child in ast.iter_child_nodes(node))

    def _name(self, node: ast.Name | ast.Attribute, guard: Guard) -> None:
        root, part = _root_of(node), node
        if not isinstance(node.ctx, ast.Load):
            return
        while isinstance(part, ast.Attribute):
            self.facts.names[self._scope].add((part.attr, guard))
            part = part.value  # type: ignore[assignment]
        if not isinstance(root, ast.Name):
            return
        imported = self._full_name(root)
        self.facts.names[self._scope].add(((imported or root.id).rpartition(".")[2], guard))
        # A name whose import fails has been reported there.
        is_reported = incompatibilities.of_name(imported) and incompatibilities.fails_at_import(imported)
        if imported and not is_reported:
            name = self._full_name(node)
            self._add(
                node,
                incompatibilities.of_name(name),
                guard._replace(raises=_RAISED.get(name.partition(".")[0], guard.raises)),
            )

    def _call(self, call: ast.Call, guard: Guard) -> None:
        for keyword in call.keywords:
            if keyword.arg and isinstance(keyword.value, ast.Constant):
                self._add(keyword, incompatibilities.of_option(keyword.arg, keyword.value.value), guard)
            elif keyword.arg in ("install_requires", "extras_require"):
                self._requirements(keyword.value, Guard(never_runs=True) if keyword.arg == "extras_require" else guard)
        if not guard.handles("ImportError") and (found := self._unbound.get(getattr(_root_of(call.func), "id", ""))):
            self._add(call, found, guard._replace(raises="NameError"))
        function = self._full_name(call.func) or getattr(call.func, "id", "")
        first = call.args[0].value if call.args and isinstance(call.args[0], ast.Constant) else None
        if function in _COMPILERS:
            has_cuda_sources = function.endswith("inline") and len(call.args) > 2
            text = ast.unparse(call)
            lists_sources = re.search(r"\.c(pp|c)?['\"]", text)  # If it does not, a variable of this file holds them.
            if has_cuda_sources or _CUDA_SOURCES.search(text if lists_sources else ast.unparse(self._tree)):
                self._add(call, incompatibilities.CUDA_EXTENSION, guard)
        elif function in ("sys.path.append", "sys.path.insert") and call.args:
            parts = re.findall(r"'([^']*)'", re.sub(r"\{[^}]*\}", "", ast.unparse(call.args[-1])))
            self._project.search_also("/".join(parts).lstrip("/"), self._file)
        elif function == "importlib.import_module" and first is None and not self._scope:
            if self._file.stem == "__init__":  # A package imports each of its modules, to fill a registry.
                self.facts.imports[""].update((file, guard) for file in self._file.parent.glob("*.py"))
        elif not isinstance(first, str):
            return
        elif function in ("importlib.import_module", "__import__") and re.fullmatch(r"\.?\w+(\.\w+)*", first):
            self._add(call, self._follow(first, guard, is_module=True)[1], guard)
        elif function.startswith("ctypes.") and _CUDA_LIBRARY.search(first):
            self._add(call, incompatibilities.CUDA_LIBRARY, guard)
        elif function.startswith(_SHELL_CALLS):
            for hit in scripts.in_shell(first):
                self._add(call, hit.incompatibility, Guard(never_runs=True) if hit.guarded else guard, hit.is_use)

    def _requirements(self, value: ast.expr, guard: Guard) -> None:
        for sequence in ast.walk(value):
            for element in getattr(sequence, "elts", ()):
                if isinstance(element, ast.Constant) and isinstance(element.value, str):
                    self._add(element, scripts.of_requirement(element.value), guard, is_use=False)
