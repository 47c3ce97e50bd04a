"""No error of a card is swallowed. The faults are injected under torch_npu's real C++, with its task queue on."""

import json
import os
import sys

import pytest
import torch

import recorder
from graph_support import captured
from npu_compat.torch_internals import trial
from support import JOBS, card_environment, run

pytestmark = pytest.mark.xdist_group("card_faults")

CARD = torch.device("cuda", 1)
FUSED = {"dense": 2, "rotary": 1, "experts": 5}  # The entries that each job leaves in the run report.
# With this variable set, every call is failed in turn, which takes about nine minutes of CPU time.
WHOLE_SWEEP = bool(os.environ.get("NPU_COMPAT_TEST_ALL_FAULTS"))


def test_a_trial_has_a_stream_of_its_own_and_names_what_was_refused():
    current = torch.cuda.current_stream(CARD)
    with pytest.raises(trial.RefusedError, match=r"^IndexError \(Dimension out of range") as caught, trial.on(CARD):
        assert trial.is_running() and torch.cuda.current_stream(CARD) != current
        torch.ones(2, device=CARD).sum(3)
    assert not caught.value.is_temporary and not trial.is_running()
    assert (torch.cuda.current_stream(CARD), torch.cuda.current_device()) == (current, 0)


def test_a_lack_of_memory_and_a_capture_are_temporary():
    def attempt(work):
        with pytest.raises(trial.RefusedError) as caught, trial.on(torch.device("cuda", 0)):
            work()
        assert caught.value.is_temporary

    attempt(lambda: torch.empty(2**45, device="cuda"))
    captured(lambda x: attempt(pytest.fail) or x + 1, torch.ones(1, device="cuda"))


@pytest.mark.parametrize("text", ["The process exits for this inner error", "sync failed, error code is 507015"])
def test_a_fatal_error_propagates_even_behind_another(text):
    with pytest.raises(ValueError, match="cleanup"), trial.on(CARD):
        try:
            raise RuntimeError(text)
        finally:
            raise ValueError("cleanup")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    environment = recorder.environment(folder, card_environment(), "failing.cpp")

    def sweep(level, most, *jobs):
        command = [sys.executable, JOBS / "card_faults.py", folder / "outcomes", 0 if WHOLE_SWEEP else most, *jobs]
        run(*command, env={**environment, "TASK_QUEUE_ENABLE": str(level)}, timeout=None if WHOLE_SWEEP else 500)
        return json.loads((folder / "outcomes").read_text())

    return sweep


@pytest.mark.parametrize(
    ("level", "most", "jobs"),
    [
        (2, 5, "dense rotary experts attention compare"),
        pytest.param(1, 8, "dense rotary experts attention compare", marks=pytest.mark.slow),
        pytest.param(1, 3, "capture", marks=pytest.mark.slow),
        pytest.param(2, 1, "capture", marks=pytest.mark.slow),
    ],
)
def test_no_injected_fault_leaves_a_job_running_without_kernels(swept, level, most, jobs):
    results = swept(level, most, "swallowing", *jobs.split())
    assert results.pop("swallowing")["outcomes"]["went on with no kernels"]
    for job, result in results.items():
        print(job, {outcome: len(faults) for outcome, faults in result["outcomes"].items()})
        assert len(result["fused"]) == FUSED.get(job, 0), job
        assert set(result["outcomes"]) <= {"raised", "recovered"}, (job, result["outcomes"])
