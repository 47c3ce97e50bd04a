"""Finds incompatibilities in Python expressions, and notes the code that their names and calls lead to."""

from __future__ import annotations

import ast
import re
from pathlib import Path

from npu_compat.diagnosis.scan import incompatibilities, launches, options, scripts
from npu_compat.diagnosis.scan.conditions import Guard
from npu_compat.diagnosis.scan.facts import Code, Hit, ModuleFacts
from npu_compat.diagnosis.scan.incompatibilities import Incompatibility
from npu_compat.diagnosis.scan.project import Project

_COMPILERS = ("torch.utils.cpp_extension.load", "torch.utils.cpp_extension.load_inline")
_CUDA_SOURCES = re.compile(r"\.cu['\"]|cuda_sources=(?!None|\[\])|with_cuda=True|extra_cuda_cflags=")
_CUDA_LIBRARY = re.compile(r"(cuda|cudart|cublas|cudnn|nccl|nvidia-ml|nvrtc)\.so")
_NOT_FOR_CUDA = re.compile(r"cpu|npu|ascend", re.IGNORECASE)
REGISTERS = re.compile(r"regist")
_MOST_FOLDERS = 20  # Any of a command's first words may be a folder in a path that is joined from parts.
_LAUNCHERS = (
    "os.system",
    "os.popen",
    "os.exec",
    "subprocess.",
    "asyncio.create_subprocess",
    "runpy.run_path",
    "importlib.util.spec_from_file_location",
)
_BUILDS_FROM_A_CONFIGURATION = re.compile(r"hydra\.utils\.(instantiate|call|get_class|get_method)")
_IMPORTERS = ("importlib.import_module", "__import__", "runpy.run_module")
# These packages import well, so a handler for ImportError does not catch their failure.
_RAISED = {"pynvml": "NVMLError", "torch": "RuntimeError"}


def _root_of(node: ast.AST) -> ast.AST:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node


def _is_switched_off(keyword: ast.keyword) -> bool:
    return keyword.arg == "enabled" and isinstance(keyword.value, ast.Constant) and not keyword.value.value


class ExpressionReader:
    def __init__(self, project: Project, file: Path) -> None:
        self._project, self._file = project, file
        self._imported: dict[str, str] = {}
        self._hits: list[Hit] = []
        self._scope = ""
        self._is_in_function = False
        self._tree = ast.Module([], [])
        self.facts = ModuleFacts()
        self._tried: dict[str, Path] = {}  # The names from a caught import of the project's own module, which may fail.
        self._machine = self.facts.machine = project.machine_for(file)._replace(absent=self.facts.absent)
        self._own_modules: set[str] = set()
        self._loop_variables: set[str] = set()

    def _add(
        self,
        node: ast.stmt | ast.expr | ast.keyword,
        found: Incompatibility | None,
        guard: Guard,
        is_use: bool = True,
        origin: Code | None = None,
    ) -> None:
        if found:
            scope = self._scope if self._is_in_function else ""  # The body of a class runs at import.
            self._hits.append(Hit(node.lineno, found, guard.handles(guard.raises), is_use, scope, guard, origin))

    def _needs(self, node: ast.expr, guard: Guard) -> None:
        """Notes that the code fails if this name stands for an import that failed, here or in another module."""
        root = getattr(_root_of(node), "id", "")
        origin = self.facts.borrowed.get(root)
        if origin and not origin.scope:  # The name is a module, so its attribute is what may be absent.
            while isinstance(node, ast.Attribute) and isinstance(node.value, ast.Attribute):
                node = node.value
            origin = Code(origin.file, getattr(node, "attr", ""))
        if root in self._tried and not guard.tests:
            self.facts.imports[self._scope].add((Code(self._tried[root]), guard._replace(raises="ImportError")))
        if root in self.facts.absent:
            self._add(node, self.facts.absent[root], guard)
        elif origin:
            self._add(node, incompatibilities.UNFOLLOWED, guard, origin=origin)

    def _follow(self, dotted: str, guard: Guard, is_module: bool) -> tuple[Code | None, Incompatibility | None]:
        """Records an import. Returns the project's own code that it names, and what is wrong with it."""
        # A folder such as ops/triton must not hide the real package on the strength of a guess about sys.path.
        guesses = not incompatibilities.of_name(dotted)
        files, rest = self._project.resolve(dotted, self._file, self.facts.is_script, guesses)
        self.facts.imports[self._scope].update((Code(file), guard) for file in files)
        own = Code(files[-1], "".join(rest[:1])) if files else None
        if rest and {dotted, dotted.rpartition(".")[0]} & self._project.extensions:
            return own, incompatibilities.CUDA_EXTENSION
        if not files and not dotted.startswith("."):
            is_compiled = incompatibilities.names_an_extension(dotted, is_module)
            return None, incompatibilities.of_name(dotted) or (
                incompatibilities.CUDA_EXTENSION if is_compiled else None
            )
        is_compiled = bool(rest) and incompatibilities.is_extension_name(rest[0])
        if is_compiled and not (files and self._project.defines(files[-1], rest[0])):
            return own, incompatibilities.CUDA_EXTENSION
        return own, None

    def _full_name(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            owner = self._full_name(node.value)
            return f"{owner}.{node.attr}" if owner else ""
        return self._imported.get(node.id, "torch" if node.id == "torch" else "") if isinstance(node, ast.Name) else ""

    def _original(self, node: ast.AST) -> str:
        return self._full_name(node).rpartition(".")[2] or options.last_name(node)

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
                waiting.append((node.body, guard.checking(node.test, True, self._machine)))
                waiting.append((node.orelse, guard.checking(node.test, False, self._machine)))
            elif isinstance(node, ast.Dict):  # Each call in it runs, but a bare name is only a choice.
                for key, value in zip(node.keys, node.values, strict=True):
                    is_choice = isinstance(value, ast.Name | ast.Attribute | ast.Lambda) and len(node.keys) > 1
                    options.note_value(self.facts, ast.Subscript(node, key or node), value)
                    waiting.append((value, options.if_chosen(guard, [key]) if is_choice else guard))
            elif isinstance(node, ast.Set):  # A set of classes or functions is there to be searched.
                waiting += ((each, guard) for each in node.elts if not isinstance(each, ast.Name | ast.Attribute))
            elif isinstance(node, ast.Call) and options.last_name(node.func) in ("isinstance", "issubclass"):
                waiting += ((each, guard) for each in node.args[:1])
            elif isinstance(node, ast.Call) and not self._scope and REGISTERS.search(options.last_name(node.func)):
                self._call(node, guard)
                waiting += ((each, options.if_chosen(guard, ast.walk(node))) for each in ast.iter_child_nodes(node))
            elif isinstance(node, ast.BoolOp):
                for part in node.values:
                    waiting.append((part, guard))
                    rest = guard.checking(part, isinstance(node.op, ast.And), self._machine)
                    guard = rest if rest.never_runs or isinstance(node.op, ast.And) else guard
            elif isinstance(node, ast.ListComp | ast.GeneratorExp):
                waiting += ((each, guard) for each in node.generators)
                tests = [test for each in node.generators for test in each.ifs]
                rest = guard.checking(ast.BoolOp(ast.And(), tests), True, self._machine)
                waiting.append((node.elt, rest if rest.never_runs else guard))
            elif isinstance(node, ast.Call) and any(map(_is_switched_off, node.keywords)):
                continue
            elif not isinstance(node, ast.Compare) or any(isinstance(part, ast.Call) for part in ast.walk(node)):
                if isinstance(node, ast.Call):
                    self._call(node, guard)
                elif isinstance(node, ast.Subscript) and options.last_name(node):
                    self.facts.passed["[]"].append(node.slice)
                waiting.extend((child, guard) for child in ast.iter_child_nodes(node))

    def _name(self, node: ast.Name | ast.Attribute, guard: Guard) -> None:
        root, part = _root_of(node), node
        if not isinstance(node.ctx, ast.Load):
            return
        # An attribute is a method, unless it belongs to one of the project's modules.
        as_function = guard if getattr(root, "id", "") in self._own_modules else guard._replace(is_choice=True)
        while isinstance(part, ast.Attribute):
            self.facts.names[self._scope] |= {(f".{part.attr}", guard), (part.attr, as_function)}
            part = part.value  # type: ignore[assignment]
        if not isinstance(root, ast.Name):
            return
        if node is not root and not guard.handles("ImportError"):
            self._needs(node, guard._replace(raises="NameError"))
        imported = self._full_name(root)
        self.facts.names[self._scope].add((self._original(root), guard))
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
        options.note_call(self.facts, call)
        for keyword in call.keywords:
            if keyword.arg == "default" and isinstance(getattr(keyword.value, "value", None), str):
                for name in options.spellings_in(call)[:1]:  # The project may give the value a meaning of its own.
                    found = incompatibilities.of_option(name, ast.literal_eval(keyword.value))
                    self._add(keyword, found, guard._replace(is_choice=True))
            elif keyword.arg and isinstance(keyword.value, ast.Constant):
                self._add(keyword, incompatibilities.of_option(keyword.arg, keyword.value.value), guard)
            elif keyword.arg in ("install_requires", "extras_require"):
                self._requirements(keyword.value, Guard(never_runs=True) if keyword.arg == "extras_require" else guard)
        if isinstance(call.func, ast.Name) and not guard.handles("ImportError"):
            self._needs(call.func, guard._replace(raises="NameError"))
        function = self._full_name(call.func) or getattr(call.func, "id", "")
        if function in _COMPILERS:
            has_cuda_sources = function.endswith("inline") and len(call.args) > 2
            text = ast.unparse(call)
            lists_sources = re.search(r"\.c(pp|c)?['\"]", text)  # If it does not, a variable of this file holds them.
            if has_cuda_sources or _CUDA_SOURCES.search(text if lists_sources else ast.unparse(self._tree)):
                self._add(call, incompatibilities.CUDA_EXTENSION, guard)
            elif not (lists_sources or function.endswith("inline")):
                self._add(call, incompatibilities.UNFOLLOWED, guard)
        elif _BUILDS_FROM_A_CONFIGURATION.fullmatch(function):
            self._add(call, incompatibilities.UNFOLLOWED, guard)
        elif function in ("sys.path.append", "sys.path.insert") and call.args:
            parts = launches.words_in(call.args[-1], self.facts.values)
            self._project.search_also("/".join(parts).lstrip("/"), self._file)
        elif function == "getattr" and len(call.args) == 2 and isinstance(call.args[1], ast.Constant):
            self._name(ast.copy_location(ast.Attribute(call.args[0], str(call.args[1].value), ast.Load()), call), guard)
        elif function in _IMPORTERS and call.args:
            self._import_by_name(call, guard)
        elif function.startswith(("ctypes.", "torch.ops.load_library", "torch.classes.load_library", *_LAUNCHERS)):
            text = " ".join(launches.words_in(call, self.facts.values))
            if function.startswith(_LAUNCHERS):
                self._launch(call, text, guard)
            elif function.startswith("torch") and not _NOT_FOR_CUDA.search(text):
                self._add(call, incompatibilities.CUDA_EXTENSION, guard._replace(raises="OSError"))
            elif _CUDA_LIBRARY.search(text):
                self._add(call, incompatibilities.CUDA_LIBRARY, guard._replace(raises="OSError"))

    def _launch(self, call: ast.Call, command: str, guard: Guard) -> None:
        for hit in scripts.in_shell(command):
            self._add(call, hit.incompatibility, Guard(never_runs=True) if hit.guarded else guard, hit.is_use)
        files = list(
            self._project.started_by(self._file, scripts.python_targets(command), command.split()[:_MOST_FOLDERS])
        )
        self.facts.imports[self._scope].update(
            (Code(file, scope), guard) for file in files for scope in ("", "__main__")
        )
        if not files and re.search(r"sys\.executable|python|torchrun", f"{ast.unparse(call)} {command}"):
            self._add(call, incompatibilities.UNFOLLOWED, guard)

    def _import_by_name(self, call: ast.Call, guard: Guard) -> None:
        """Each module that the name may stand for is imported, if the name's variable has the fitting value."""
        template, holes = launches.template_of(call.args[0], self.facts.values)
        package = next((each for each in (*call.args[1:2], *(k.value for k in call.keywords))), None)
        if template.startswith(".") and isinstance(package, ast.Constant) and isinstance(package.value, str):
            template = package.value + template
        words = launches.words_in(call.args[0], self.facts.values)
        if not re.fullmatch(r"\.*[\w*]+(\.[\w*]+)*", template):
            names = {}
        elif "*" not in template:
            names = {template: ""}
        elif template.strip("*."):
            names = self._project.modules_like(template, self._file)
        else:
            names = {word: word for word in words if re.fullmatch(r"\w+(\.\w+)*", word)}
        in_a_loop = not self._loop_variables.isdisjoint(
            options.last_name(each) for hole in holes for each in ast.walk(hole)
        )
        if not names and self._file.stem == "__init__" and not self._scope:  # A package fills its registry.
            names, in_a_loop = self._project.modules_like(".*", self._file), True
        if not names:
            self._add(call, incompatibilities.UNFOLLOWED, guard)
        for name, part in names.items():
            is_sure = in_a_loop or not holes or len(names) == 1
            chosen = guard if is_sure else guard.given(ast.Compare(holes[0], [ast.Eq()], [ast.Constant(part)]), True)
            own, found = self._follow(name, chosen, is_module=True)
            self._add(call, found if incompatibilities.fails_at_import(name) else None, chosen)
            if own:  # What the module defines is looked up by name too.
                self.facts.imports[self._scope].add((Code(own.file, "*"), chosen))

    def _requirements(self, value: ast.expr, guard: Guard) -> None:
        for sequence in ast.walk(value):
            for element in getattr(sequence, "elts", ()):
                if isinstance(element, ast.Constant) and isinstance(element.value, str):
                    self._add(element, scripts.of_requirement(element.value), guard, is_use=False)
