"""The emulated HCCL: its results, and what becomes of a job when a rank fails."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from npu_compat.emulator import session, sessions
from support import JOBS, card_environment, torchrun

# A rank that calls HCCL's C interface, and so starts at once.
RANK = """
import ctypes, os, signal, sys, time
rank, hccl, comm = int(sys.argv[1]), ctypes.CDLL("libhccl.so"), ctypes.c_void_p()
hccl.aclGetRecentErrMsg.restype = ctypes.c_char_p

def check(result):
    if result:
        sys.exit(hccl.aclGetRecentErrMsg().decode())

def join(card=rank):
    check(hccl.aclrtSetDevice(card))
    check(hccl.HcclCommInitRootInfo(2, b"test", rank, ctypes.byref(comm)))

def all_reduce(count=1, type=2):
    data = (ctypes.c_int32 * count)(rank + 1)
    check(hccl.HcclAllReduce(data, data, ctypes.c_uint64(count), type, 0, comm))
    print(data[0], flush=True)
"""


def two_ranks(*sources, **variables):
    """Exit status, output and errors of each. No launcher is there to end one when the other fails."""
    with session(2, card_environment(**variables)) as environment:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", RANK + textwrap.dedent(source), str(rank)],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank, source in enumerate(sources)
        ]
        try:
            outputs = [rank.communicate(timeout=120) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    return [(rank.returncode, *output) for rank, output in zip(ranks, outputs, strict=True)]


@pytest.mark.ranks
def test_every_collective():
    with session(3, card_environment()) as environment:
        done = torchrun(JOBS / "collectives.py", ranks=3, env=environment)
        counts = sessions.tally(environment)["collective"]
        assert not list(Path(environment["NPU_COMPAT_EMULATED_FOLDER"]).glob("hccl-*-*-*-?"))
    assert done.stdout.count("is done") == 3
    assert (counts["HcclReduce"], counts["HcclSend"], counts["HcclRecv"]) == (3, 4, 4)


def test_a_port_range_must_be_set_in_all_ranks_or_in_none():
    for status, _, errors in two_ranks("join()", "os.environ['HCCL_NPU_SOCKET_PORT_RANGE'] = 'auto'; join()"):
        assert status == 1 and "in all ranks or in none" in errors


def test_a_slow_rank_is_waited_for():
    slow = "time.sleep(0.5); join(); time.sleep(0.5); all_reduce()"
    assert two_ranks("join(); all_reduce()", slow) == [(0, "3\n", "")] * 2


def test_the_message_of_a_rank_that_has_ended_still_arrives():
    arguments = "ctypes.byref(data), ctypes.c_uint64(1), 2, 1 - rank, comm"
    receiver = f"join(); time.sleep(0.5); data = ctypes.c_int32(); check(hccl.HcclRecv({arguments})); print(data.value)"
    sender = f"join(); data = ctypes.c_int32(7); check(hccl.HcclSend({arguments}))"
    assert two_ranks(receiver, sender)[0] == (0, "7\n", "")


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 ended before HcclAllReduce(1 int32, SUM)"),
        ("os._exit(0)", "rank 1 ended before"),
        ("hccl.HcclCommDestroy(comm); time.sleep(0.5)", "its process group was destroyed"),
    ],
)
def test_a_rank_that_ends_makes_the_other_fail(end, message):
    status, output, errors = two_ranks("join(); all_reduce(); all_reduce()", f"join(); all_reduce(); {end}")[0]
    assert (status, output) == (1, "3\n")
    assert message in errors


def test_a_forked_worker_does_not_keep_a_dead_rank_alive(tmp_path):
    fifo = tmp_path / "rank 0 has failed"
    os.mkfifo(fifo)
    survivor = f"import atexit; atexit.register(open, {str(fifo)!r}, 'w'); join(); all_reduce()"
    with_worker = f"join(); os.fork() and os._exit(0); open({str(fifo)!r})"
    assert "rank 1 ended" in two_ranks(survivor, with_worker)[0][2]


@pytest.mark.parametrize("other", ["all_reduce(count=2)", "all_reduce(type=4)"])
def test_ranks_that_disagree_both_fail(other):
    for status, output, errors in two_ranks("join(); all_reduce()", f"join(); {other}"):
        assert (status, output) == (1, "")
        assert "inconsistent between ranks" in errors


def test_the_time_limit_is_kept():
    errors = two_ranks("join()", "pass", HCCL_CONNECT_TIMEOUT=1)[0][2]
    assert "rank 1 did not reach the new communicator within 1 s (HCCL_CONNECT_TIMEOUT)" in errors


def test_ranks_on_one_card_are_warned():
    assert "ranks 0 and 1 share emulated card 0" in two_ranks("join(0)", "join(0)")[1][2]


@pytest.mark.ranks
def test_a_rank_killed_before_the_first_collective(tmp_path):
    start = f"""
        import torch, torch_npu, torch.distributed as dist
        torch.npu.set_device(rank)
        dist.init_process_group("hccl", "file://{tmp_path}/store", rank=rank, world_size=2)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(1, device="npu"))
    """
    survivor, killed = two_ranks(start, start)
    assert (survivor[0], killed[0]) == (1, -signal.SIGKILL)
    assert "rank 1 of the job ended before it joined" in survivor[2]
