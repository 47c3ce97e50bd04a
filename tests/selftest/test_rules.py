"""The selftest asks the card about every row of the table, and names the wrong ones."""

import pytest
import torch
import torch_npu

from npu_compat.ascend import releases, rules
from npu_compat.cli import selftest
from npu_compat.selftest.bare_card import short
from npu_compat.selftest.checks import rules as check
from npu_compat.selftest.results import Result

pytestmark = pytest.mark.xdist_group("rules")


@pytest.fixture(scope="module")
def answers():
    """A release line of torch_npu that was not recorded gets the rules of all lines, two of which it does not need."""
    found = check.ask_the_card()
    if any(releases.cann_for(torch_npu.__version__) in row.cann for row in rules.all_rows()):
        return found
    needless = ("gelu.out", "linalg_cholesky")
    refused = {(name, short(dtype)) for name in needless for dtype in rules.of(name).refused}
    return [answer._replace(outcome="refuses") if answer[:2] in refused else answer for answer in found]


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
    counts, *notes, measure = check.verdicts(answers)
    assert counts == "rules: 3 missing, 1 needless, 0 not asked about" and notes[-1].startswith("needless")
    assert {note.partition(":")[0] for note in notes} == {
        "missing rule for tanh in float64",
        "needless rule for tanh in float16",
        "missing rule for matmul in 7 dimensions",
        "missing rule for max_pool2d_with_indices in float32, bfloat16, float16",
    }
    assert measure.error == 3 and not measure.holds


def test_hundreds_of_differences_take_a_few_short_lines(answers, capsys):
    opposite = [answer._replace(outcome="refuses" if answer.outcome == "takes" else "takes") for answer in answers]
    *notes, measure = check.verdicts(opposite)
    results = [Result("rules.table", card, "fail", measures=(measure,), notes=tuple(notes)) for card in range(8)]
    selftest._print_check("[1/1]", 11, results)
    heading, *rows, rest = capsys.readouterr().out.splitlines()
    assert (
        len(notes) > 200 and notes[0] in heading and rest.strip() == f"and {len(notes) - 8} more; --json has them all"
    )
    assert len(rows) == 7 and all("missing rule" in row and len(row) < 200 for row in rows)
