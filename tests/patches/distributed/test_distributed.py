"""nccl, DDP, FSDP and float64 collectives on two ranks."""

import json
import runpy

import pytest

from support import JOBS, torchrun

JOB = JOBS / "two_ranks.py"

pytestmark = [pytest.mark.ranks, pytest.mark.xdist_group("two_ranks")]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(JOB, cwd=folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("check", runpy.run_path(str(JOB))["CHECKS"])
def test_on_two_ranks(failures, check):
    for rank in failures:
        assert rank[check] is None, rank[check]
