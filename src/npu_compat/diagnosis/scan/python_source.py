"""Finds incompatibilities in Python source."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable, Iterable

from npu_compat.diagnosis.scan import incompatibilities, scripts
from npu_compat.diagnosis.scan.fallbacks import ModuleFacts, Reference
from npu_compat.diagnosis.scan.guards import Guard
from npu_compat.diagnosis.scan.incompatibilities import Hit, Incompatibility

_COMPILERS = ("torch.utils.cpp_extension.load", "torch.utils.cpp_extension.load_inline")
_CUDA_SOURCES = re.compile(r"\.cu['\"]|cuda_sources=(?!None|\[\])|with_cuda=True|extra_cuda_cflags=")
_CUDA_LIBRARY = re.compile(r"lib(cuda|cudart|cublas|cudnn|nccl|nvidia-ml|nvrtc)\.so")
# These packages import on Ascend, so an incompatibility in one is reported where it is used, not at the import.
_HARMLESS_TO_IMPORT = ("torch", "transformers", "diffusers")
_SHELL_CALLS = ("os.system", "os.popen", "subprocess.")


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Bad escapes in the user's strings are not our business.
        return ast.parse(source)


def _root_of(node: ast.AST) -> ast.AST:
    return _root_of(node.value) if isinstance(node, ast.Attribute) else node


class Reader:
    """Reads one module, or the cells of one notebook, which share their imports."""

    def __init__(self, is_local: Callable[[str], bool]) -> None:
        self._is_local = is_local
        self._imported: dict[str, str] = {}
        self._hits: list[Hit] = []
        self._function = ""
        self._top_level: set[ast.FunctionDef] = set()
        self.facts = ModuleFacts(set(), set(), set(), False)

    def read(self, tree: ast.Module) -> list[Hit]:
        self._hits = []
        # Only a plain function is called by its name alone. A decorator may register it with something else.
        self._top_level = {node for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list}
        self.facts.functions.update(node.name for node in self._top_level)
        if any(isinstance(node, ast.If) and "__main__" in ast.unparse(node.test) for node in tree.body):
            self.facts = self.facts._replace(is_script=True)
        self._block(tree.body, Guard())
        return self._hits

    def _add(
        self, node: ast.stmt | ast.expr | ast.keyword, found: Incompatibility | None, guard: Guard, is_use: bool = True
    ) -> None:
        if found:
            self._hits.append(
                Hit(node.lineno, found, guard.handles(guard.raises), is_use, self._function, guard.raises)
            )

    def _block(self, statements: Iterable[ast.stmt], guard: Guard) -> None:
        for statement in statements:
            self._statement(statement, guard)
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return | ast.Continue):
                guard = guard.checking(statement.test, False)

    def _statement(self, node: ast.stmt, guard: Guard) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, guard)
            return
        inner = dict.fromkeys(("body", "orelse", "finalbody"), guard)
        if isinstance(node, ast.If):
            inner["body"], inner["orelse"] = guard.checking(node.test, True), guard.checking(node.test, False)
        elif isinstance(node, ast.With):
            for item in node.items:
                inner["body"] = inner["body"].within(item.context_expr)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            inner["body"] = Guard(guard.checked)  # A function runs after the try block around it has ended.
        elif handlers := getattr(node, "handlers", None):
            inner["body"] = guard.handling(handlers)
            inner["orelse"] = guard._replace(checked=inner["body"].handles("ImportError"))
        for field, value in ast.iter_fields(node):
            if field == "body" and isinstance(node, ast.FunctionDef) and node in self._top_level:
                self._function = node.name
                self._block(value, inner[field])
                self._function = ""
            elif field in inner:
                self._block(value, inner[field])
            elif field in ("handlers", "cases"):
                for clause in value:
                    self._block(clause.body, guard)
            else:
                self._expressions(value if isinstance(value, list) else [value], guard)
        for decorator in getattr(node, "decorator_list", ()):
            if self._full_name(getattr(decorator, "func", decorator)) == "triton.jit":
                self._add(decorator, incompatibilities.TRITON, guard._replace(raises=self._raised_without_triton()))

    def _raised_without_triton(self) -> str:
        """A kernel's definition is never reached without Triton: the import before it fails first."""
        imports = (hit.raises for hit in self._hits if hit.incompatibility is incompatibilities.TRITON)
        return next(imports, "ImportError")

    def _import(self, node: ast.Import | ast.ImportFrom, guard: Guard) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                dotted, top = alias.name, alias.name.partition(".")[0]
                name, meaning = (alias.asname, dotted) if alias.asname else (top, top)
            else:
                dotted = "." * node.level + ".".join(filter(None, [node.module, alias.name]))
                top, name, meaning = dotted.partition(".")[0], alias.asname or alias.name, dotted
                if alias.asname:
                    self.facts.names.add(Reference(self._function, alias.name, guard))
            self.facts.imports.add(Reference(self._function, dotted, guard))
            found = incompatibilities.of_name(dotted)
            if not top or (found and self._is_local(top)):
                continue
            self._imported[name] = meaning
            if top not in _HARMLESS_TO_IMPORT:
                self._add(node, found, guard)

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
                last = node.id if isinstance(node, ast.Name) else node.attr
                self.facts.names.add(Reference(self._function, last, guard))
            if isinstance(node, ast.Name | ast.Attribute) and (name := self._full_name(node)):
                imported = self._full_name(_root_of(node))
                if name.partition(".")[0] in _HARMLESS_TO_IMPORT or not incompatibilities.of_name(imported):
                    self._add(node, incompatibilities.of_name(name), guard)
            elif isinstance(node, ast.IfExp):
                waiting.append((node.test, guard))
                waiting.append((node.body, guard.checking(node.test, True)))
                waiting.append((node.orelse, guard.checking(node.test, False)))
            elif not isinstance(node, ast.Compare) or not self._only_compares_names(node):
                if isinstance(node, ast.Call):
                    self._call(node, guard)
                waiting.extend((child, guard) for child in ast.iter_child_nodes(node))

    @staticmethod
    def _only_compares_names(node: ast.Compare) -> bool:
        """``x.dtype == torch.float8_e4m3fn`` computes nothing in FP8."""
        return not any(isinstance(part, ast.Call) for part in ast.walk(node))

    def _call(self, call: ast.Call, guard: Guard) -> None:
        for keyword in call.keywords:
            if keyword.arg and isinstance(keyword.value, ast.Constant):
                self._add(keyword, incompatibilities.of_option(keyword.arg, keyword.value.value), guard)
            elif keyword.arg in ("install_requires", "extras_require"):
                self._requirements(keyword.value, Guard(checked=True) if keyword.arg == "extras_require" else guard)
        function = self._full_name(call.func) or getattr(call.func, "id", "")
        first = call.args[0].value if call.args and isinstance(call.args[0], ast.Constant) else None
        if function in _COMPILERS:
            has_cuda_sources = function.endswith("inline") and len(call.args) > 2
            if has_cuda_sources or _CUDA_SOURCES.search(ast.unparse(call)):
                self._add(call, incompatibilities.CUDA_EXTENSION, guard)
        elif not isinstance(first, str):
            return
        elif function in ("importlib.import_module", "__import__") and re.fullmatch(r"\w+(\.\w+)*", first):
            self._add(call, incompatibilities.of_name(first), guard)
            self.facts.imports.add(Reference(self._function, first, guard))
        elif function.startswith("ctypes.") and _CUDA_LIBRARY.search(first):
            self._add(call, incompatibilities.CUDA_LIBRARY, guard)
        elif function.startswith(_SHELL_CALLS):
            for hit in scripts.in_shell(first):
                self._add(call, hit.incompatibility, Guard(checked=True) if hit.guarded else guard, hit.is_use)

    def _requirements(self, value: ast.expr, guard: Guard) -> None:
        for sequence in ast.walk(value):
            for element in getattr(sequence, "elts", ()):
                if isinstance(element, ast.Constant) and isinstance(element.value, str):
                    self._add(element, scripts.of_requirement(element.value), guard, is_use=False)
