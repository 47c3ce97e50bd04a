"""A quick sample of the generated programs. tests/helpers/generated_modules.py runs them for any number of minutes."""

import collections

import pytest

import generated_modules


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 160), marks=pytest.mark.slow)], ids=str)
def test_generated_programs_behave_the_same_with_and_without_fusion(seeds):
    differences, fused = {}, collections.Counter()
    for seed in seeds:
        differences[seed], launches = generated_modules.check(seed)
        fused.update(name for name, count in launches.items() if count)
    assert {seed: difference for seed, difference in differences.items() if difference} == {}
    assert min(fused["npu_rms_norm"], fused["npu_rotary_mul"], fused["npu_swiglu"]) >= len(seeds) // 4
