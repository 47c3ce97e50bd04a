"""The selftest asks the card about every row of the table, and names the wrong ones."""

import pytest
import torch

from npu_compat.ascend import rules
from npu_compat.selftest.checks import rules as check

pytestmark = pytest.mark.xdist_group("rules")


@pytest.fixture(scope="module")
def answers():
    return check.ask_the_card()


def test_the_emulated_card_answers_as_every_row_says(answers):
    *notes, measure = check.verdicts(answers)
    assert notes == [] and measure.holds


def test_rows_that_are_wrong_in_either_direction_are_named(answers, monkeypatch):
    true = rules.of
    planted = {
        "tanh": true("tanh")._replace(refused=true("tanh").refused - {torch.float64} | {torch.float16}),
        "matmul": true("matmul")._replace(most_dimensions=8),
        "max_pool2d_with_indices": true("max_pool2d_with_indices")._replace(gives={}),
    }
    monkeypatch.setattr(rules, "of", lambda name: planted.get(name) or true(name))
    *notes, measure = check.verdicts(answers)
    assert {note.partition(":")[0] for note in notes} == {
        "missing rule for tanh in float64",
        "needless rule for tanh in float16",
        "missing rule for matmul in 7 dimensions",
        "missing rule for max_pool2d_with_indices in float32, bfloat16, float16",
    }
    assert measure.error == 3 and not measure.holds
