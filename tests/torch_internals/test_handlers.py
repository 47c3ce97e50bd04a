"""A handler in code that uses torch must not be able to swallow a card's error. See torch_internals/trial.py."""

import ast

import pytest

from support import REPOSITORY

pytestmark = pytest.mark.torch_free

PACKAGE = REPOSITORY / "src" / "npu_compat"
BROAD = {"BaseException", "Exception", "RuntimeError", "OutOfMemoryError"}
# These run no job on a card. The selftest and the doctor report every error, from processes of their own.
APART = ("emulator/", "selftest/", "checkpoint/", "diagnosis/doctor/")
# These guard nothing that reaches a card, or let every error through but one that torch raises on the host.
HOST_ONLY = {
    ("integrations/transformers/attention/mask_rules.py", "_agrees"),
    ("patches/cuda/answers.py", "accepts"),
    ("patches/distributed/gloo.py", "collective"),
    ("standins/torchvision_readers.py", "_only_warning"),
}


def names_in(node):
    return {getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node)}


def can_swallow(node):
    if isinstance(node, ast.Call):
        return "suppress" in names_in(node.func) and any(BROAD & names_in(each) for each in node.args)
    if not isinstance(node, ast.ExceptHandler) or (node.type and not BROAD & names_in(node.type)):
        return False
    returns = any(isinstance(each, ast.Return | ast.Continue | ast.Break) for each in ast.walk(node))
    always_raises = isinstance(node.body[-1], ast.Raise) and not returns
    return not always_raises and "is_fatal" not in names_in(node)


def functions_that_can_swallow(node, function="<module>"):
    if can_swallow(node):
        yield function
    for child in ast.iter_child_nodes(node):
        yield from functions_that_can_swallow(child, getattr(node, "name", None) if is_function(node) else function)


def is_function(node):
    return isinstance(node, ast.FunctionDef)


def uses_torch(tree):
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = [getattr(node, "module", None) or alias.name for node in imports for alias in node.names]
    return any(module.partition(".")[0] in ("torch", "torch_npu") for module in modules)


def test_each_broad_handler_raises_again_or_asks_whether_the_error_is_fatal():
    trees = {str(file.relative_to(PACKAGE)): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
    found = {
        (file, function)
        for file, tree in trees.items()
        if uses_torch(tree) and not file.startswith(APART)
        for function in functions_that_can_swallow(tree)
    }
    assert sorted(found - HOST_ONLY) == []


@pytest.mark.parametrize(
    ("handler", "is_refused"),
    [
        ("except: pass", True),
        ("except (KeyError, RuntimeError): return None", True),
        ("except Exception as error:\n  if short(error): return None\n  raise", True),
        ("except Exception as error:\n  if trial.is_fatal(error): raise", False),
        ("except trial.RefusedError: pass", False),
        ("except BaseException: undo(); raise", False),
        ("finally:\n  with contextlib.suppress(Exception): pass", True),
    ],
)
def test_the_rule_itself(handler, is_refused):
    assert any(functions_that_can_swallow(ast.parse(f"try: work()\n{handler}"))) == is_refused
