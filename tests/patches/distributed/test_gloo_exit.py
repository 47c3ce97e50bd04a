"""This runs on every stack, because torch_npu 2.7 is the one that could hang here."""

from support import torchrun

JOB = """
import npu_compat, os, torch, torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("gloo")
x = torch.full((2,), dist.get_rank() + 1.0, device="cuda")
dist.all_reduce(x)
assert x.tolist() == [3, 3]
"""


def test_a_job_ends_right_after_a_gloo_collective_of_card_tensors(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert torchrun(tmp_path / "job.py").returncode == 0
