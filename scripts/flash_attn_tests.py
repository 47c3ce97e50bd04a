"""Runs a seeded sample of flash-attn's own tests against the stand-in.

    git clone --branch v2.8.3 https://github.com/Dao-AILab/flash-attention
    npu-compat run --emulate -- python scripts/flash_attn_tests.py flash-attention

Nothing in the checkout is built or changed. Other arguments go to pytest.

For each test function it draws up to 100 cases whose sequence lengths and hidden size are at most 256. It lends the
stand-in three helpers that only the tests use, and divides the loss test's vocabularies by 1,000. It makes
`normalize_flash_attn_S` return its input, since our probabilities are normalised already. It leaves out the test of
race conditions and the count of Triton compilations.
"""

import argparse
import ast
import importlib
import importlib.util
import itertools
import math
import random
import sys
import types
from pathlib import Path

import pytest

import npu_compat

FILES = ("test_flash_attn.py", "test_rotary.py", "ops/triton/test_layer_norm.py", "losses/test_cross_entropy.py")
SIZES = ("seqlen", "seqlen_q", "seqlen_k", "hidden_size")
LEFT_OUT = ("test_flash_attn_race_condition", "test_compilation_count")
# The tests import these from the package, although only tests use them.
LENT = {
    "flash_attn.flash_attn_interface": ("_get_block_size_n",),
    "flash_attn.ops.triton.layer_norm": ("layer_norm_ref", "rms_norm_ref"),
}


def lend_test_helpers(checkout):
    import torch

    for module, names in LENT.items():
        source = checkout.joinpath(*module.split(".")).with_suffix(".py")
        functions = [node for node in ast.parse(source.read_bytes()).body if getattr(node, "name", None) in names]
        namespace = {"torch": torch, "F": torch.nn.functional}
        exec(compile(ast.Module(functions, []), source, "exec"), namespace)
        vars(importlib.import_module(module)).update({name: namespace[name] for name in names})


class Sample:
    """A pytest plugin. It samples before pytest multiplies the parameters out, which would give 500,000 cases."""

    def __init__(self, cases, longest):
        self._cases, self._longest = cases, longest

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector, name, obj):
        if name in LEFT_OUT:
            return []
        if name == "normalize_flash_attn_S":  # The stand-in's probabilities are normalised already.
            setattr(collector.obj, name, lambda probabilities, *args, **kwargs: probabilities)
        if name.startswith("test_") and hasattr(obj, "pytestmark"):
            axes = [self._choices(*mark.args) for mark in obj.pytestmark if mark.name == "parametrize"]
            count = math.prod(map(len, axes))
            chosen = set(random.Random(0).sample(range(count), min(count, self._cases)))
            cases = [dict(itertools.chain(*case)) for n, case in enumerate(itertools.product(*axes)) if n in chosen]
            if not cases:
                return []
            sampled = pytest.mark.parametrize(list(cases[0]), [tuple(case.values()) for case in cases])
            obj.pytestmark = [sampled.mark, *(mark for mark in obj.pytestmark if mark.name != "parametrize")]
        return None

    def _choices(self, names, values):
        """The values of one mark that are small enough, each as (name, value) pairs."""
        names = [name.strip() for name in names.split(",")]
        values = [value // 1000 for value in values] if names == ["vocab_size"] else values
        choices = [list(zip(names, value if len(names) > 1 else [value], strict=True)) for value in values]
        return [pairs for pairs in choices if all(value <= self._longest for name, value in pairs if name in SIZES)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a checkout of flash-attention at v2.8.3")
    parser.add_argument("--cases", type=int, default=100, help="the most cases for each test function")
    parser.add_argument("--longest", type=int, default=256, help="the largest sequence length and hidden size")
    options, for_pytest = parser.parse_known_args()
    files = [options.checkout / "tests" / file for file in FILES]
    if missing := [file for file in files if not file.is_file()]:
        parser.error(f"{options.checkout} is not a checkout of flash-attention: it has no {missing[0]}")
    if not npu_compat.status()["active"]:
        parser.error(f"npu_compat is off: {npu_compat.status()['reason']}")
    sys.dont_write_bytecode = True
    lend_test_helpers(options.checkout)
    if importlib.util.find_spec("triton") is None:
        # test_rotary.py imports triton for a test that is left out. The compiler must not find that empty module.
        importlib.import_module("torch._inductor.runtime.hints")
        sys.modules["triton"] = types.ModuleType("triton")
    fixed = ["--import-mode=importlib", "-p", "no:cacheprovider", "-W", "ignore::npu_compat.FallbackWarning"]
    return pytest.main([*map(str, files), *fixed, *for_pytest], [Sample(options.cases, options.longest)])


if __name__ == "__main__":
    sys.exit(main())
