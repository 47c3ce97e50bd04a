"""Runs a seeded sample of the tests of fla, causal-conv1d or mamba-ssm against the stand-in.

    git clone --branch v0.5.2 https://github.com/fla-org/flash-linear-attention
    npu-compat run --emulate -- python scripts/recurrent_tests.py flash-linear-attention

The other two are https://github.com/Dao-AILab/causal-conv1d at v1.6.1 and https://github.com/state-spaces/mamba at
v2.3.2. Nothing in the checkout is built or changed. Other arguments go to pytest.

The tests import their reference formulas from the package, so those are lent from the checkout. A test that calls any
other name that the stand-in lacks, or an option that it refuses, is skipped with that reason.
"""

import argparse
import ast
import importlib
import re
import sys
import types
from pathlib import Path

import einops
import pytest
import torch
from flash_attn_tests import Sample

import npu_compat

FILES = {
    "fla": "ops/test_gdn ops/test_kda modules/test_conv modules/test_l2norm modules/test_layernorm_gated",
    "causal_conv1d": "test_causal_conv1d",
    "mamba_ssm": "ops/test_selective_scan ops/triton/test_selective_state_update ops/triton/test_layernorm_gated "
    "ops/triton/test_ssd",
}
REFERENCE = re.compile(r"naive_\w+|\w+_ref|assert_close|get_abs_err|get_err_ratio")
SETTINGS = {"device": "cuda", "FLA_CACHE_MODE": types.SimpleNamespace(uses_default_config=lambda: False)}
# These repeat one call thousands of times, or test the order of CUDA's atomic additions, or need 2 ** 31 elements.
LEFT_OUT = re.compile("race_condition|deterministic|reproducible|large_batch|large_nt")


def lacking(name):
    return lambda *args, **kwargs: pytest.skip(f"the stand-in lacks {name}")


def references(checkout, module):
    """The plain PyTorch functions in one module of the checkout, or in its folder."""
    path = checkout.joinpath(*module.split("."))
    namespace = {"torch": torch, "F": torch.nn.functional, "Tensor": torch.Tensor, "logger": sys.modules["logging"]}
    namespace |= {"rearrange": einops.rearrange, "repeat": einops.repeat, "FLA_CI_ENV": False}
    if module.startswith("mamba_ssm"):
        namespace["causal_conv1d_fn"] = importlib.import_module("causal_conv1d").causal_conv1d_fn
        namespace["selective_scan_fn"] = importlib.import_module("mamba_ssm").selective_scan_fn
    for source in sorted(path.glob("*.py")) if path.is_dir() else [path.with_suffix(".py")]:
        for node in ast.parse(source.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and REFERENCE.fullmatch(node.name):
                node.decorator_list = []
                exec(compile(ast.Module([node], []), source, "exec"), namespace)
    return namespace


def lend(checkout, package, file):
    """Supplies each name that a test file imports from the package, and that the stand-in lacks."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if not isinstance(node, ast.ImportFrom) or node.module.partition(".")[0] != package:
            continue
        try:
            module = importlib.import_module(node.module)
        except ImportError:
            module = sys.modules[node.module] = types.ModuleType(node.module)
        lent = {**SETTINGS, **references(checkout, node.module)}
        for name in (alias.name for alias in node.names if not hasattr(module, alias.name)):
            setattr(module, name, lent.get(name, False if name.isupper() else lacking(f"{node.module}.{name}")))


class SmallSample(Sample):
    """Keeps the cases whose sizes the emulator can afford."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector, name, obj):
        return [] if LEFT_OUT.search(name) else super().pytest_pycollect_makeitem(collector, name, obj)

    def _choices(self, names, values):
        names = names if isinstance(names, str) else ",".join(names)
        if "," in names:
            values = [getattr(value, "values", value) for value in values]
        else:
            values = [value.values[0] if hasattr(value, "marks") else value for value in values]
        return [pairs for pairs in super()._choices(names, values) if self._is_short(dict(pairs))]

    def _is_short(self, case):
        lengths = [case.get("T") or 0, sum(case.get("lengths") or []), *(case.get("cu_seqlens") or [])]
        return max(lengths) <= self._longest

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except NotImplementedError as refusal:
            pytest.skip(str(refusal))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--cases", type=int, default=20, help="the most cases for each test function")
    parser.add_argument("--longest", type=int, default=512, help="the largest sequence length")
    options, for_pytest = parser.parse_known_args()
    package = next((name for name in FILES if (options.checkout / name / "__init__.py").is_file()), None)
    if package is None:
        parser.error(f"{options.checkout} is not a checkout of any of {', '.join(FILES)}")
    if not npu_compat.status()["active"]:
        parser.error(f"npu_compat is off: {npu_compat.status()['reason']}")
    sys.dont_write_bytecode = True
    importlib.import_module("torch._dynamo")  # It must not take mamba's folder tests/ops/triton for Triton.
    files = [options.checkout / "tests" / f"{name}.py" for name in FILES[package].split()]
    for file in files:
        lend(options.checkout, package, file)
    fixed = ["--import-mode=importlib", "--noconftest", "-c", "/dev/null", "-p", "no:cacheprovider"]
    return pytest.main([*map(str, files), *fixed, *for_pytest], [SmallSample(options.cases, options.longest)])


if __name__ == "__main__":
    sys.exit(main())
