"""Every kernel goes through the registry, and two patches that share an operator work in either order."""

import ast
import json
import sys

from support import JOBS, REPOSITORY, run

PACKAGE = REPOSITORY / "src" / "npu_compat"
REGISTERING = {"Library", "_dispatch_library", "_scoped_library", "impl", "register_kernel", "get_kernel"}


def called_names(file):
    calls = [node.func for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)]
    return {getattr(function, "attr", None) or getattr(function, "id", None) for function in calls}


def test_only_the_registry_registers_kernels():
    """The emulator stands for torch_npu, and is no part of the layer."""
    files = [file for file in PACKAGE.rglob("*.py") if called_names(file) & REGISTERING]
    found = {str(file.relative_to(PACKAGE)) for file in files}
    assert {name for name in found if not name.startswith("emulator/")} == {"torch_internals/registry.py"}


def test_each_pair_of_patches_that_shares_an_operator_works_in_both_orders():
    pairs = json.loads(run(sys.executable, JOBS / "shared_operators.py").stdout.splitlines()[-1])
    assert ["wide-dtypes", "pooling-indices"] in pairs and len(pairs) > 5
