"""torch's own OpInfo samples: through torch_npu's real C++, and for values and gradients on the emulator."""

import contextlib
import json
import random
import sys

import pytest
import torch

import opinfo_comparison
import opinfo_samples
import recorder
from npu_compat.patches.operators import rare_tensors
from support import JOBS, card_environment, run

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("opinfo")]

SAMPLED_PAIRS = 300
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# These pairs fail on the emulator, so they are kept out of the sample.
KNOWN_FAULTS = {
    "addbmm": ((torch.float32, torch.float16), "the emulator cannot grow the first argument of addbmm_"),
    "addr": (
        (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
        "behind a guard the CPU grows the first argument of addr_, which the emulator cannot",
    ),
    "stft": ((torch.float32, torch.float64), "torch_npu has no gradient for the window"),
    "nn.functional.max_unpool2d.grad": (FLOATS, "torch_npu refuses the memory format that the gradient asks for"),
    "grid_sampler_2d": ((torch.bfloat16,), "the layer computes in float32, and the CPU in bfloat16"),
    "linalg.householder_product": ((torch.complex64,), "the gradient differs by 0.08%"),
}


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
    known = {(name, dtype) for name, (dtypes, _) in KNOWN_FAULTS.items() for dtype in dtypes}
    pairs = opinfo_samples.pairs(opinfo_samples.operators())
    pairs = [(op, dtype) for op, dtype in pairs if (opinfo_samples.name_of(op), dtype) not in known]
    faults = {}
    for op, dtype in random.Random(0).sample(pairs, SAMPLED_PAIRS):
        rare_tensors.forget()  # Each pair must work as the first of its process.
        faults[opinfo_samples.name_of(op), dtype] = opinfo_comparison.first_fault(op, dtype, 2)
    assert {pair: fault for pair, fault in faults.items() if fault} == {}
    assert sum(fault == "" for fault in faults.values()) > 0.95 * SAMPLED_PAIRS


def unrecorded(results):
    """The rare dtypes among results on a card that would have met an unguarded operator."""
    on_card = {tensor.dtype for tensor in opinfo_samples.tensors(results) if tensor.is_cuda}
    return (on_card & rare_tensors.WATCHED) - rare_tensors._seen


def test_each_binary_operator_records_the_dtype_that_a_scalar_on_the_cpu_gives_it():
    missed, tried = [], 0
    for op in [op for op in opinfo_samples.operators() if isinstance(op, opinfo_samples.database().BinaryUfuncInfo)]:
        for scalar in (torch.tensor(2.0, dtype=torch.float64), 1j):
            for function in filter(None, (op.op, op.method_variant, op.operator_variant)):
                rare_tensors.forget()
                with contextlib.suppress(RuntimeError, TypeError):  # Most take no complex number, and some no scalar.
                    missed += [op.name] * bool(unrecorded(function(torch.tensor([1, 2]).cuda(), scalar)))
                    tried += 1
    # In these the second argument is a count, which no program gives as a float64 tensor.
    assert [name for name in missed if "polynomial" not in name] == []
    assert tried > 100


@pytest.mark.parametrize("name", KNOWN_FAULTS)
def test_a_known_fault_is_still_one(name):
    (op,) = (op for op in opinfo_samples.operators() if opinfo_samples.name_of(op) == name)
    assert any(opinfo_comparison.first_fault(op, dtype, 4) for dtype in KNOWN_FAULTS[name][0])
