"""On two cards: a cu_seqlens buffer that a collective refills in the middle of a forward pass is read again."""

import functools
import os

import torch
import torch.distributed as dist
from torch.distributed import broadcast

import npu_compat  # noqa: F401
from dense_attention import in_one_pass
from npu_compat.attention import fused_attention
from npu_compat.emulator import counters

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
group, q = dist.group.WORLD, torch.randn(8, 2, 16).cuda()


def bounds(cut):
    return torch.tensor([0, cut, 8], device="cuda", dtype=torch.int32)


def attend(boundaries):
    return fused_attention(q, q, q, cu_seqlens=boundaries, causal=True)


def in_one_batch(buffer):
    dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, buffer, 1 - rank)])[0].wait()


def past_the_dispatcher(buffer):
    backend = group._get_backend(torch.device("npu"))
    (backend.recv([buffer], 0, 0) if rank else backend.send([buffer], 1, 0)).wait()


functional = torch.ops._c10d_functional
REFILLS = {
    "irecv": lambda buffer: (dist.irecv(buffer, 0) if rank else dist.isend(buffer, 1)).wait(),
    "batch_isend_irecv": in_one_batch,
    "broadcast": lambda buffer: broadcast(buffer, 0),
    "broadcast of a part": lambda buffer: broadcast(buffer[1:2], 0, async_op=True).wait(),
    "all_reduce": lambda buffer: dist.all_reduce(buffer, dist.ReduceOp.MAX),
    "scatter": lambda buffer: dist.scatter(buffer, None if rank else [bounds(5), bounds(5)], 0),
    "all_gather": lambda buffer: dist.all_gather([bounds(0), buffer], bounds(5)),
    "reduce_scatter": lambda buffer: dist.reduce_scatter_tensor(buffer, bounds(5).repeat(2), dist.ReduceOp.MAX),
    "functional": lambda buffer: functional.wait_tensor(functional.broadcast_(buffer, 0, group.group_name)),
    "the backend's own method": past_the_dispatcher,
}
expected = attend([0, 5, 8])


def layers(name):
    buffer = bounds(3 if rank else 5)
    attend(buffer)
    REFILLS[name](buffer)
    counters().reset()
    outs = []
    for _ in range(16):
        outs.append(attend(buffer))
        dist.all_reduce(torch.ones(2, device="cuda"))  # As FSDP and tensor parallelism do between layers.
    assert counters().calls["host_sync"] <= 2, (name, counters().calls["host_sync"])
    assert all(torch.equal(out, expected) for out in outs), f"stale after {name}"


for name in REFILLS:
    in_one_pass(functools.partial(layers, name))
dist.destroy_process_group()
