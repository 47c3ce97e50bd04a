"""The suite runs on two emulated cards, with the layer on."""

import os

import pytest
from hypothesis import HealthCheck, settings

import npu_compat
from npu_compat.core import routes

os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    if not npu_compat.status()["active"]:
        raise pytest.UsageError(f"Run the tests through scripts/test.sh: {npu_compat.status()['reason']}")


@pytest.fixture(autouse=True)
def _each_notice_is_given_again():
    routes.reset()
