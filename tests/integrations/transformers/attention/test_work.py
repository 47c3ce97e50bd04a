"""The bounds on the work that a forward pass hands to the card, counted as the benchmark counts it."""

import runpy

import pytest

from support import REPOSITORY
from tiny_transformers import both_names

BENCHMARK = runpy.run_path(str(REPOSITORY / "benchmarks" / "attention_work.py"))
measure = BENCHMARK["measure"]


@both_names
@pytest.mark.parametrize("case", BENCHMARK["CASES"])
def test_bounds(name, case):
    work = measure(case, name, layers=16)
    assert work.error < 1e-3
    assert work.reads <= 4
    assert work.reads == measure(case, name, layers=2).reads
    assert 1 <= work.launches_per_layer <= (2 if "images" in case else 1)
    assert 1 <= work.pairs_over_needed <= 1.15
    assert not work.has_square_mask


def test_the_counts_can_fail():
    work = measure("packed, position_ids", "sdpa", layers=2)
    assert work.has_square_mask
    assert work.pairs_over_needed > 7
