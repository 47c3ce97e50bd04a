"""A tensor that is passed to a child process is the same memory there."""

import sys

import pytest

from support import card_environment, run

JOB = """
import npu_compat, torch, torch.multiprocessing as mp

def add(view, untouched):
    assert view.is_cuda and view.tolist() == [1, 2] and untouched.sum().item() == 300_000
    view += 10
    torch.cuda.synchronize()

if __name__ == "__main__":
    values, large = torch.arange(4.0, device="cuda"), torch.ones(300_000, device="cuda")
    child = mp.get_context("spawn").Process(target=add, args=(values[1:3], large))
    child.start()
    child.join()
    assert child.exitcode == 0 and values.tolist() == [0, 11, 12, 3]
    del child, values, large
    torch.cuda.empty_cache()
    assert torch.ones(4, device="cuda").sum().item() == 4
"""


@pytest.mark.ranks
@pytest.mark.parametrize("expandable", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_child_writes_to_its_parents_tensor(tmp_path, expandable):
    (tmp_path / "job.py").write_text(JOB)
    environment = card_environment(PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}")
    run(sys.executable, tmp_path / "job.py", env=environment)
