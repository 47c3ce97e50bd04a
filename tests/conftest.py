"""The suite runs on two emulated cards, with the layer on. Plain pytest runs the files that need neither."""

import gc
import os
import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import npu_compat
from npu_compat.core import routes

gc.set_threshold(100_000)  # Garbage collection is slow with torch and transformers loaded.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Some libraries contact the model hub as they are imported. Only a test marked `pretrained` may.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_LAYER = npu_compat.status()["active"]
EXPECTED_SKIPS = Path(__file__).with_name("expected_skips.txt")


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help=f"fail a skip that {EXPECTED_SKIPS.name} lacks")


def pytest_report_header():
    return [] if HAS_LAYER else ["The layer is off, so only torch_free files run. scripts/test.sh runs all of them."]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    # A file's mark is read from its text, since importing another file without a card would fail.
    if isinstance(collector, pytest.Module) and not HAS_LAYER and "mark.torch_free" not in collector.path.read_text():
        collector.collect = list
    return fail_if_unexpected((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_unexpected((yield), item.config)


def fail_if_unexpected(report, config):
    if report.skipped and config.option.strict_skips and not hasattr(report, "wasxfail"):
        stack, reason = re.match(r"\d+\.\d+", version("torch"))[0], report.longrepr[2]
        rows = [line.split(maxsplit=1) for line in EXPECTED_SKIPS.read_text().splitlines() if line[:1].isdigit()]
        if not any(stack in stacks.split(",") and words in reason for stacks, words in rows):
            report.outcome, report.longrepr = "failed", f"{EXPECTED_SKIPS.name} has no such skip on {stack}: {reason}"
    return report


@pytest.fixture(autouse=True)
def _each_notice_is_given_again():
    routes.reset()


@pytest.fixture(autouse=True)
def _no_rare_tensor_has_reached_a_card():
    """Otherwise the guards that one test switches on would decide the route of the next."""
    if HAS_LAYER and "torch" in sys.modules:
        from npu_compat.patches.operators import rare_tensors

        rare_tensors.forget()


@pytest.fixture(autouse=True)
def _only_pretrained_tests_reach_the_hub(request, monkeypatch):
    if request.node.get_closest_marker("pretrained"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_HUB_OFFLINE")


@pytest.fixture
def fresh_compiler():
    import torch

    torch.compiler.reset()
    yield
    torch.compiler.reset()
