"""With every target imported, each patch is in the state that this stack should give it."""

import json
from importlib.metadata import version

from npu_compat import catalog
from npu_compat.core.import_watch import is_installed
from support import python

IMPORT_EVERY_TARGET = """
import importlib, json, npu_compat
from npu_compat import catalog

for patch in catalog.PATCHES:
    try:
        importlib.import_module(patch.target or "npu_compat")
    except ModuleNotFoundError as error:
        assert patch.target.startswith(error.name), error
importlib.import_module("torch").ones(1, device="cuda")  # Deferred patches apply only now.
print(json.dumps(npu_compat.status()["patches"]))
"""
# Every other patch must apply, if its library is installed.
NOT_NEEDED = {"deepspeed-accelerator", "tensorflow-found-early", "run-report", "run-report-operators", "run-compare"}
NOT_NEEDED_BY_RELEASE = {
    ("torch", ("2.10.", "2.13.")): {"jagged-tensors", "out-of-memory"},
    ("torch", "2.13."): {"out-dtype"},
    ("torch", ("2.5.", "2.6.", "2.7.")): {"grouped-mm"},
    ("transformers", "4."): {"transformers-experts", "transformers-int8-experts", "transformers-video"},
    ("transformers", ("4.53.", "4.57.", "5.")): {"transformers-generation"},
    ("transformers", "4.53."): {
        "qwen3-vl-experts",
        "gpt-oss-experts",
        "deepseek-v2-experts",
        "transformers-fp8",
        "transformers-paligemma",
    },
    ("transformers", "5."): {
        "qwen3-vl-experts",
        "gpt-oss-experts",
        "deepseek-v2-experts",
        "transformers-causal-mask",
        "transformers-paligemma",
    },
    ("torchvision", ("0.20.", "0.21.", "0.22.", "0.23.", "0.24.", "0.25.")): {"torchvision-readers"},
}


def expected_state(patch):
    if patch.target and not is_installed(patch.target.partition(".")[0]):
        return "pending"
    here = [
        names
        for (package, start), names in NOT_NEEDED_BY_RELEASE.items()
        if is_installed(package) and version(package).startswith(start)
    ]
    return "skipped" if patch.name in NOT_NEEDED.union(*here) else "applied"


def test_each_patch_is_in_its_expected_state():
    done = python(IMPORT_EVERY_TARGET)
    found = json.loads(done.stdout.splitlines()[-1])
    assert {
        patch.name: found[patch.name]
        for patch in catalog.PATCHES
        if found[patch.name]["state"] != expected_state(patch)
    } == {}
    assert "This is lost" not in done.stderr
