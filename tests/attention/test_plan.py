"""The plan alone: the pairs that its launches visit are the pairs that the pattern asks for."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from attention_cases import Pack, packs
from dense_attention import band
from npu_compat.ascend import limits
from npu_compat.attention import plan as planning
from npu_compat.attention.key_ranges import Shape, of_pattern
from npu_compat.attention.pattern import CAUSAL, Pattern
from npu_compat.attention.plan import Unplannable, plan


def visits(planned, shape):
    """How often each pair counts in the result."""
    counts = torch.zeros(shape, dtype=torch.long)
    for launch in planned.launches:
        for queries, keys in zip(launch.queries, launch.keys, strict=True):
            seen = band(len(queries), len(keys), window=launch.band)
            assert seen.numel() and seen.any(1).all(), "the operator refuses a row without a key"
            rows = torch.tensor(queries)
            if not planned.merged:
                counts[rows] = 0
            counts[rows[:, None], torch.tensor(keys)] += seen
    return counts


@settings(max_examples=400)
@given(packs(with_spans=True, longest=40) | packs(with_spans=False), st.booleans())
def test_launches_cover_the_pattern_exactly_and_within_bounds(pack, window_cuts_spans):
    pack = pack._replace(window_cuts_spans=window_cuts_spans)
    visible = pack.mask()
    rows, key = of_pattern(Shape(1, *visible.shape), pack.pattern()), torch.arange(visible.shape[1])
    assert torch.equal((key >= torch.tensor(rows.start)[:, None]) & (key < torch.tensor(rows.stop)[:, None]), visible)
    try:
        planned = plan(pack.pattern())
    except Unplannable:
        assert pack.pattern().band.right != 0
        assume(False)
    assert torch.equal(visits(planned, visible.shape), visible.long())
    assert sum(launch.k_ends[-1] for launch in planned.launches) <= 4 * visible.shape[1]
    if pack.causal or not pack.window:
        assert len(planned.launches) <= (2 if pack.spans else 1)


@pytest.mark.parametrize("sees", ["prefix", "itself"])
def test_hundreds_of_images_in_one_sample_copy_few_keys(sees):
    pack = Pack([1500], [1500], True, None, tuple((n + 1, n + 5) for n in range(0, 1500, 5)), sees)
    planned = plan(pack.pattern())
    assert len(planned.launches) == 2
    assert sum(launch.k_ends[-1] for launch in planned.launches) <= 4 * 1500
    assert torch.equal(visits(planned, (1500, 1500)), pack.mask().long())


def test_the_worked_example(monkeypatch):
    def sequences():
        launches = plan.__wrapped__(Pattern(((0, 10, 0, 10),), CAUSAL, ((3, 7),))).launches
        return [list(zip(launch.queries, launch.keys, strict=True)) for launch in launches]

    assert sequences() == [[(range(3), range(3)), (range(7, 10), range(10))], [(range(3, 7), range(7))]]
    monkeypatch.setattr(planning, "KEY_BUDGET", 1)
    assert sequences() == [[(range(10), range(10))], [(range(5, 2, -1), range(6, 3, -1))]]


def test_launches_stay_within_the_operators_limits():
    lengths = [300_000] * 7 + [1] * 2500
    launches = plan(Pack(lengths, lengths, True).pattern()).launches
    assert [len(launch.queries) for launch in launches] == [3, 3, 1024, 1024, 453]
    assert max(launch.q_ends[-1] for launch in launches) <= limits.ATTENTION_TOKENS


def test_one_sequence_beyond_the_limit_is_not_planned():
    with pytest.raises(Unplannable, match="1,000,000"):
        plan(Pattern(((0, 1_000_001, 0, 1_000_001),), CAUSAL))
