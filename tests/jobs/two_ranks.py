"""Checks written for CUDA and NCCL. test_distributed.py runs them all in one job, and reads each one's outcome."""

import npu_compat  # noqa: F401  # isort: skip
import json
import os
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support import close, on_card

RANK = int(os.environ.get("LOCAL_RANK", "0"))
BIG = 2.0**52


def network(dtype=torch.float):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)


def train(model, rows, device, dtype):
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.1), torch.arange(16, dtype=dtype).view(4, 4).sin()
    for _ in range(3):
        optimizer.zero_grad()
        model(data[rows].to(device)).square().mean().backward()
        optimizer.step()
    return model(data.to(device))


def matches_one_process(model, dtype=torch.float, tolerance=1e-5):
    out = train(model, slice(2 * RANK, 2 * RANK + 2), "cuda", dtype)
    on_card(out)
    close(out, train(network(dtype), slice(4), "cpu", dtype), tolerance)


def doubles(*values):
    return torch.tensor(values, dtype=torch.double, device="cuda")


def check_collectives_in_a_graph():
    x, gathered, graph = torch.ones(2, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(x.clone())
    with torch.cuda.graph(graph):
        total = x * (RANK + 1)
        dist.all_reduce(total)
        dist.all_gather_into_tensor(gathered, total + RANK)
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        assert gathered.tolist() == [3 * value] * 2 + [3 * value + 1] * 2


def check_sync_batch_norm():
    data, rows = torch.arange(60.0).view(5, 4, 3).sin(), [slice(2), slice(2, 5)][RANK]
    whole, inputs = nn.BatchNorm1d(4), data.clone().requires_grad_()
    shared, share = nn.SyncBatchNorm(4, device="cuda"), data[rows].cuda().requires_grad_()
    expected, out = whole(inputs), shared(share)
    (expected * data.cos()).sum().backward()
    (out * data[rows].cos().cuda()).sum().backward()
    dist.all_reduce(shared.weight.grad)
    close(out, expected[rows])
    close(share.grad, inputs.grad[rows])
    close(shared.weight.grad, whole.weight.grad)
    close(shared.running_var, whole.running_var)


def check_ddp_with_gradients_in_bf16():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    model = nn.parallel.DistributedDataParallel(network().cuda())
    with pytest.raises(ValueError, match="bucket annotation"):
        model.register_comm_hook(None, with_a_wrong_annotation)
    model.register_comm_hook(None, bf16_compress_hook)
    matches_one_process(model, tolerance=1e-2)


def with_a_wrong_annotation(state, bucket: int):
    return bucket


def check_backend_spellings():
    assert dist.is_backend_available("nccl") and dist.is_backend_available("cpu:gloo,cuda:nccl")
    assert "nccl" in dist.get_backend_config()
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    assert options.is_high_priority_stream
    for backend in (None, "NCCL", dist.Backend.NCCL, dist.Backend("nccl"), dist.get_backend(), "cuda:nccl", "hccl"):
        group = dist.new_group(backend=backend, pg_options=options)
        x = torch.tensor([RANK + 1.0], device="cuda")
        dist.all_reduce(x, group=group)
        assert x.item() == 3 and type(group._get_backend(torch.device("cuda"))).__name__ == "ProcessGroupHCCL"


def check_names_read_back():
    assert dist.get_backend() == "nccl" == dist.Backend.NCCL and f"{dist.get_backend()}" == "nccl"
    assert dist.get_backend_config() == "cuda:nccl" and dist.get_default_backend_for_device("cuda") == "nccl"
    assert eval("dist.get_backend()[:]", {"__name__": "deepspeed.comm", "dist": dist}) == "hccl"


def check_a_backend_for_each_device():
    group = dist.new_group(backend="cpu:gloo,cuda:nccl", device_id=torch.device("cuda", RANK))
    for x in (torch.ones(1), torch.ones(1).cuda()):
        dist.all_reduce(x, group=group)
        assert x.item() == 2
    assert dist.get_backend(group) == "cpu:gloo,cuda:nccl"


def check_objects_and_barriers():
    gathered, sent = [None, None], [f"from {RANK}"]
    dist.all_gather_object(gathered, {"rank": torch.tensor(RANK).cuda()})
    dist.broadcast_object_list(sent, src=1, device=torch.device("cuda", RANK))
    dist.barrier(device_ids=[RANK])
    assert [entry["rank"].item() for entry in gathered] == [0, 1] and sent == ["from 1"]


def check_float64_all_reduce():
    operations = dist.ReduceOp
    for operation, expected in (
        (operations.SUM, [BIG + 1, 5]),
        (operations.AVG, [BIG / 2 + 0.5, 2.5]),
        (operations.MAX, [BIG, 3]),
        (operations.MIN, [1, 2]),
        (operations.PRODUCT, [BIG, 6]),
    ):
        x = doubles(1 if RANK else BIG, 2 + RANK)
        dist.all_reduce(x, operation)
        assert x.tolist() == expected
    scalar, pair = doubles(1 if RANK else BIG)[0], torch.tensor([1j * RANK + 1], dtype=torch.cdouble).cuda()
    dist.all_reduce(scalar, async_op=True).wait()
    dist.all_reduce(pair)
    assert (scalar.item(), pair.item()) == (BIG + 1, 2 + 1j)


def check_float64_reduce_and_scatter():
    own = [1, 2] if RANK else [BIG, BIG]
    x, listed, flat = doubles(*own), doubles(0), doubles(0)
    dist.reduce_scatter(listed, list(x.chunk(2)))
    dist.reduce_scatter_tensor(flat, x)
    dist.reduce(x, dst=1)
    assert listed.item() == flat.item() == BIG + 1 + RANK
    assert x.tolist() == ([BIG + 1, BIG + 2] if RANK else own)
    with pytest.raises(ValueError, match="world size"):
        dist.reduce_scatter_tensor(flat, flat)


def check_float64_dtensor():
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

    partial = DTensor.from_local(
        doubles(*([1, 2] if RANK else [BIG, BIG])), init_device_mesh("cuda", (2,)), [Partial()]
    )
    assert partial.full_tensor().tolist() == [BIG + 1, BIG + 2]
    assert partial.redistribute(placements=[Shard(0)]).to_local().tolist() == [BIG + 1 + RANK]


def check_ddp():
    for ids in ([RANK], [f"cuda:{RANK}"], [torch.device("cuda", RANK)], None):
        matches_one_process(nn.parallel.DistributedDataParallel(network().cuda(), ids, ids and ids[0]))


def check_ddp_in_float64():
    matches_one_process(nn.parallel.DistributedDataParallel(network(torch.double).cuda()), torch.double, 1e-13)


def check_fsdp_with_a_distributed_checkpoint():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    for strategy, card in ((ShardingStrategy.NO_SHARD, RANK), (ShardingStrategy.FULL_SHARD, torch.device("cuda"))):
        model = FullyShardedDataParallel(network(), sharding_strategy=strategy, device_id=card, sync_module_states=True)
        matches_one_process(model)
        dcp.save(get_model_state_dict(model), checkpoint_id=strategy.name)
        restored = network().cuda()
        dcp.load(restored.state_dict(), checkpoint_id=strategy.name)
        close(restored(torch.ones(4).cuda()), model(torch.ones(4).cuda()))


def check_fsdp2():
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for mesh in (init_device_mesh("cuda", (2,)), DeviceMesh.from_group(dist.group.WORLD, "cuda"), None):
        matches_one_process(fully_shard(network().cuda(), mesh=mesh))


def check_sharded_grad_scaler():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    weight, scaler = nn.Parameter(torch.ones(1).cuda()), ShardedGradScaler("cuda")
    optimizer = torch.optim.SGD([weight], lr=0.5)
    for factor, expected in ((torch.inf if RANK else 1, 1), (1, 0.5)):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.item() == expected


def mine(*shape):
    return torch.full(shape, RANK + 1.0, device="cuda")


def check_gather():
    options = dist.GatherOptions()
    options.rootRank = 1
    ways = (
        lambda into: dist.group.WORLD.gather([into] if RANK else [], [mine(2)], options).wait(),
        lambda into: dist.group.WORLD.gather(into if RANK else [], mine(2), 1).wait(),
        lambda into: dist.gather(mine(2), into if RANK else None, group_dst=1),
        lambda into: dist.gather(mine(2), into if RANK else None, 1, dist.new_group(backend="gloo")),
    )
    for gather in ways:
        into = [torch.zeros(2, device="cuda") for _ in range(2)]
        gather(into)
        assert torch.cat(into).tolist() == ([1, 1, 2, 2] if RANK else [0] * 4)
    names = [None, None] if RANK else None
    dist.gather_object(f"rank {RANK}", names, group_dst=1)
    assert names == (["rank 0", "rank 1"] if RANK else None)


def check_card_tensors_in_a_gloo_group():
    group = dist.new_group(backend="gloo")
    total, sent, reduced, exact = mine(2, 3).T, mine(2), mine(2), doubles(1 if RANK else BIG)
    assert dist.all_reduce(total, group=group, async_op=True).get_future().wait()[0].is_cuda
    dist.broadcast(sent, 1, group)
    dist.reduce(reduced, 0, dist.ReduceOp.MAX, group)
    dist.all_reduce(exact, group=group)
    assert (total.unique().tolist(), sent.tolist(), exact.item()) == ([3], [2, 2], BIG + 1)
    assert RANK or reduced.tolist() == [2, 2]
    parts, joined, part, swapped = [mine(1), mine(1)], mine(2), mine(1), mine(2)
    dist.all_gather(parts, mine(1), group)
    dist.all_gather_into_tensor(joined, mine(1), group)
    dist.scatter(part, None if RANK else [mine(1) * 5, mine(1) * 6], 0, group)
    dist.all_to_all_single(swapped, mine(2), group=group)
    dist.barrier(group, device_ids=[RANK])
    assert torch.cat(parts).tolist() == joined.tolist() == swapped.tolist() == [1, 2] and part.item() == 5 + RANK
    on_card(total, sent, *parts, joined, part, swapped)
    after = mine(1)
    dist.all_reduce(after)
    assert after.item() == 3


def check_ddp_over_gloo():
    group = dist.new_group(backend="gloo")
    matches_one_process(nn.parallel.DistributedDataParallel(network().cuda(), [RANK], process_group=group))


def check_a_saved_dtensor_loads():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.save(distribute_tensor(torch.arange(4.0), init_device_mesh("cuda", (2,)), [Shard(0)]), f"shard{RANK}.pt")
    loaded = torch.load(f"shard{RANK}.pt", weights_only=False)
    on_card(loaded)
    assert loaded.to_local().tolist() == [2 * RANK, 2 * RANK + 1]


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(f"cuda:{RANK}")
    dist.init_process_group("nccl", device_id=torch.device("cuda", RANK), timeout=timedelta(seconds=200))
    failures = {}
    for name, check in CHECKS.items():
        try:
            check()
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
    Path(f"rank{RANK}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()
