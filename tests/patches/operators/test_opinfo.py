"""torch's own OpInfo samples: through torch_npu's real C++, and for values and gradients on the emulator."""

import json
import random
import sys

import pytest

import opinfo_comparison
import opinfo_samples
import recorder
from support import JOBS, card_environment, run

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("opinfo")]

SAMPLED_PAIRS = 300


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorder")
    environment = recorder.environment(folder, card_environment())

    def faults(layer, only=""):
        run(
            sys.executable, JOBS / "recorded_operators.py", folder / "faults", layer, only, env=environment, timeout=580
        )
        return json.loads((folder / "faults").read_text())

    return faults


def test_no_pair_would_fail_on_a_card(recorded):
    faults = recorded("npu_compat")
    assert {pair: fault for pair, fault in faults.items() if fault} == {}
    assert sum(fault == "" for fault in faults.values()) > max(0.97 * len(faults), 5000)


def test_the_recorder_sees_faults_without_the_layer(recorded):
    faults = recorded("torch_npu", r"^(tanh|softmax|nn.functional.max_pool2d)$")
    assert faults["tanh float32"] == ""
    assert faults["tanh float64"] == "forward: aclnnTanh refuses float64"
    assert faults["softmax float64"].startswith("backward: ")
    assert "int8" in faults["nn.functional.max_pool2d float32"]


def test_a_seeded_sample_gives_the_values_and_gradients_of_the_cpu():
    pairs = random.Random(0).sample(opinfo_samples.pairs(opinfo_samples.operators()), SAMPLED_PAIRS)
    faults = {(opinfo_samples.name_of(op), dtype): opinfo_comparison.first_fault(op, dtype, 2) for op, dtype in pairs}
    assert {pair: fault for pair, fault in faults.items() if fault} == {}
    assert sum(fault == "" for fault in faults.values()) > 0.95 * SAMPLED_PAIRS
