"""Whole jobs under the real launchers. Each script in jobs/ holds its own checks, and leaves a file for each rank."""

import shlex
import socket
import sys
import tempfile
from pathlib import Path

import pytest

import loopback
from npu_compat.processes import startup
from support import JOBS, card_environment, run

pytestmark = [pytest.mark.frameworks, pytest.mark.ranks]


def command(name):
    """A launcher as its users start it. Under ``python -m`` it would be ``__main__``, which is told "CUDA"."""
    return Path(sys.executable).with_name(name)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def assert_both_ranks_ended(folder):
    assert sorted(path.name for path in folder.glob("rank*")) == ["rank0", "rank1"]


def layered(**variables):
    """As under ``npu-compat run``."""
    return startup.environment_with_layer(card_environment(**variables))


@pytest.fixture
def with_ray(tmp_path):
    # Ray puts sockets in its folder, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:

        def start(*arguments, **variables):
            environment = card_environment(RAY_TMPDIR=folder, **loopback.RAY_VARIABLES, **variables)
            return run(*loopback.only(*arguments), env=environment, cwd=tmp_path, timeout=500)

        yield start


def test_torchrun_starts_a_rank_for_each_gpu():
    launcher = [command("torchrun"), "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=gpu", "--no-python"]
    assert run(*launcher, "printenv", "WORLD_SIZE", env=layered()).stdout == "2\n2\n"


def test_two_launchers_make_one_job_as_two_machines_would(tmp_path):
    job = "import torch; d = torch.distributed; d.init_process_group('nccl'); x = torch.ones(1).cuda()"
    (tmp_path / "job.py").write_text(f"{job}; d.all_reduce(x); assert x == 2; d.destroy_process_group(); print('ok')")
    launcher = f"{command('torchrun')} --nnodes=2 --master-addr=127.0.0.1 --master-port={free_port()}"
    nodes = [f"CUDA_VISIBLE_DEVICES={n} {launcher} --nproc-per-node=gpu --node-rank={n} job.py" for n in (0, 1)]
    done = run("sh", "-c", f"{nodes[0]} & {nodes[1]} && wait $!", env=layered(), cwd=tmp_path)
    assert done.stdout.count("ok") == 2


def test_accelerate_launch_with_trainer(tmp_path):
    launcher = [command("accelerate"), "launch", "--multi_gpu", "--num_processes=2", "--gpu_ids=1,0"]
    script = JOBS / "accelerate_and_trainer.py"
    done = run(*launcher, f"--main_process_port={free_port()}", script, env=layered(), cwd=tmp_path)
    assert_both_ranks_ended(tmp_path)
    assert "changes order" in done.stderr


def test_deepspeed_launcher_with_zero_2_and_3(tmp_path):
    launcher = [command("deepspeed"), f"--master_port={free_port()}"]
    environment = layered(CUDA_VISIBLE_DEVICES="1,2", DS_ACCELERATOR="cuda", NPU_COMPAT_EMULATED=4)
    run(*launcher, JOBS / "deepspeed_zero.py", env=environment, cwd=tmp_path, timeout=500)
    assert_both_ranks_ended(tmp_path)


def test_lightning_with_ddp(tmp_path):
    run(sys.executable, JOBS / "lightning_ddp.py", cwd=tmp_path)
    assert_both_ranks_ended(tmp_path)


def test_ray_tasks_actors_and_placement_groups(with_ray):
    with_ray(sys.executable, JOBS / "ray_core.py")


@pytest.mark.parametrize(
    ("before", "options", "cards"),
    [
        ([], ['--resources={"NPU": 2}'], "0 1"),
        ([], ["--num-gpus=2"], "0 1"),
        (["env", "CUDA_VISIBLE_DEVICES=1", sys.executable, "-m", "npu_compat", "run"], [], "1"),
    ],
    ids=["npu resource", "gpu resource", "with the layer"],
)
def test_ray_cluster_started_earlier(with_ray, before, options, cards):
    head = ["--head", "--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"]
    start = [*before, str(command("ray")), "start", *head, "--num-cpus=1", f"--object-store-memory={2**27}", *options]
    driver = [sys.executable, str(JOBS / "ray_client_of_cluster.py")]
    assert f"cards: {cards}\n" in with_ray("sh", "-c", f"{shlex.join(start)} && {shlex.join(driver)}").stdout


def test_ray_train_with_use_gpu(with_ray, tmp_path):
    with_ray(sys.executable, JOBS / "ray_train.py")
    assert_both_ranks_ended(tmp_path)
