"""Finds obstacles in Python source."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable, Iterable

from npu_compat.diagnosis.scan import guards, obstacles, scripts
from npu_compat.diagnosis.scan.obstacles import Hit, Obstacle

_COMPILERS = ("torch.utils.cpp_extension.load", "torch.utils.cpp_extension.load_inline")
_CUDA_SOURCES = re.compile(r"\.cu['\"]|cuda_sources=(?!None|\[\])|with_cuda=True|extra_cuda_cflags=")
_CUDA_LIBRARY = re.compile(r"lib(cuda|cudart|cublas|cudnn|nccl|nvidia-ml|nvrtc)\.so")
# These packages import on Ascend, so an obstacle in one is reported where it is used, not at the import.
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

    def read(self, tree: ast.Module) -> list[Hit]:
        self._hits = []
        self._block(tree.body, checked=False, caught=False)
        return self._hits

    def _add(self, node: ast.stmt | ast.expr | ast.keyword, obstacle: Obstacle | None, guarded: bool) -> None:
        if obstacle:
            self._hits.append(Hit(node.lineno, obstacle, guarded))

    def _block(self, statements: Iterable[ast.stmt], checked: bool, caught: bool) -> None:
        for statement in statements:
            self._statement(statement, checked, caught)
            leaves = isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return | ast.Continue)
            checked = checked or (leaves and guards.implies_presence(statement.test, False))  # type: ignore[attr-defined]

    def _statement(self, node: ast.stmt, checked: bool, caught: bool) -> None:
        """`checked`: an availability test has passed. `caught`: a failure here is handled."""
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, checked or caught)
            return
        inner = dict.fromkeys(("body", "orelse", "finalbody"), (checked, caught))
        if isinstance(node, ast.If):
            for field, outcome in (("body", True), ("orelse", False)):
                inner[field] = (checked or guards.implies_presence(node.test, outcome), caught)
        elif isinstance(node, ast.With):
            if any(guards.suppresses_a_failed_import(item.context_expr) for item in node.items):
                inner["body"] = (checked, True)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            inner["body"] = (checked, False)  # A function runs after the try block around it has ended.
        elif guards.survives_a_failed_import(getattr(node, "handlers", [])):
            inner["body"], inner["orelse"] = (checked, True), (True, caught)
        for field, value in ast.iter_fields(node):
            if field in inner:
                self._block(value, *inner[field])
            elif field in ("handlers", "cases"):
                for clause in value:
                    self._block(clause.body, checked, caught)
            else:
                self._expressions(value if isinstance(value, list) else [value], checked or caught)
        for decorator in getattr(node, "decorator_list", ()):
            if self._full_name(getattr(decorator, "func", decorator)) == "triton.jit":
                self._add(decorator, obstacles.TRITON, checked or caught)

    def _import(self, node: ast.Import | ast.ImportFrom, guarded: bool) -> None:
        for alias in node.names:
            module = alias.name if isinstance(node, ast.Import) else "" if node.level else node.module or ""
            top = module.partition(".")[0]
            if not module:
                continue
            if isinstance(node, ast.Import):
                name, meaning = (alias.asname, module) if alias.asname else (top, top)
                obstacle = obstacles.of_module(module)
            else:
                name, meaning = alias.asname or alias.name, f"{module}.{alias.name}"
                obstacle = obstacles.of_imported_name(module, alias.name)
            if obstacle and self._is_local(top):
                continue
            self._imported[name] = meaning
            if top not in _HARMLESS_TO_IMPORT:
                self._add(node, obstacle, guarded)

    def _full_name(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            owner = self._full_name(node.value)
            return f"{owner}.{node.attr}" if owner else ""
        return self._imported.get(node.id, "torch" if node.id == "torch" else "") if isinstance(node, ast.Name) else ""

    def _expressions(self, roots: list[object], guarded: bool) -> None:
        # No recursion: generated code nests deeper than Python's stack.
        waiting = [(root, guarded) for root in roots if isinstance(root, ast.AST)]
        while waiting:
            node, guarded = waiting.pop()
            if isinstance(node, ast.Name | ast.Attribute) and (name := self._full_name(node)):
                imported = self._full_name(_root_of(node))
                if name.partition(".")[0] in _HARMLESS_TO_IMPORT or not obstacles.of_name(imported):
                    self._add(node, obstacles.of_name(name), guarded)
            elif isinstance(node, ast.IfExp):
                waiting.append((node.test, guarded))
                waiting.append((node.body, guarded or guards.implies_presence(node.test, True)))
                waiting.append((node.orelse, guarded or guards.implies_presence(node.test, False)))
            elif not isinstance(node, ast.Compare) or not self._only_compares_names(node):
                if isinstance(node, ast.Call):
                    self._call(node, guarded)
                waiting.extend((child, guarded) for child in ast.iter_child_nodes(node))

    @staticmethod
    def _only_compares_names(node: ast.Compare) -> bool:
        """``x.dtype == torch.float8_e4m3fn`` computes nothing in FP8."""
        return not any(isinstance(part, ast.Call) for part in ast.walk(node))

    def _call(self, call: ast.Call, guarded: bool) -> None:
        for keyword in call.keywords:
            if keyword.arg and isinstance(keyword.value, ast.Constant):
                self._add(keyword, obstacles.of_option(keyword.arg, keyword.value.value), guarded)
            elif keyword.arg in ("install_requires", "extras_require"):
                self._requirements(keyword.value, guarded or keyword.arg == "extras_require")
        function = self._full_name(call.func) or getattr(call.func, "id", "")
        first = call.args[0].value if call.args and isinstance(call.args[0], ast.Constant) else None
        if function in _COMPILERS:
            has_cuda_sources = function.endswith("inline") and len(call.args) > 2
            if has_cuda_sources or _CUDA_SOURCES.search(ast.unparse(call)):
                self._add(call, obstacles.CUDA_EXTENSION, guarded)
        elif not isinstance(first, str):
            return
        elif function in ("importlib.import_module", "__import__") and re.fullmatch(r"\w+(\.\w+)*", first):
            self._add(call, obstacles.of_module(first), guarded)
        elif function.startswith("ctypes.") and _CUDA_LIBRARY.search(first):
            self._add(call, obstacles.CUDA_LIBRARY, guarded)
        elif function.startswith(_SHELL_CALLS):
            for hit in scripts.in_shell(first):
                self._add(call, hit.obstacle, guarded or hit.guarded)

    def _requirements(self, value: ast.expr, guarded: bool) -> None:
        for sequence in ast.walk(value):
            for element in getattr(sequence, "elts", ()):
                if isinstance(element, ast.Constant) and isinstance(element.value, str):
                    self._add(element, scripts.of_requirement(element.value), guarded)
