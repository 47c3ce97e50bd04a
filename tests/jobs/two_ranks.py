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

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:  # Compat: torch < 2.6.
    from torch.distributed._composable.fsdp import fully_shard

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
    assert dist.is_backend_available("nccl")
    assert dist.is_backend_available("cpu:gloo,cuda:nccl") == dist.is_backend_available("cpu:gloo")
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
    assert dist.get_backend_config() == "cuda:nccl"
    assert torch.__version__ < "2.6" or dist.get_default_backend_for_device("cuda") == "nccl"
    assert eval("dist.get_backend()[:]", {"__name__": "deepspeed.comm", "dist": dist}) == "hccl"


def check_a_backend_for_each_device():
    bound = {} if torch.__version__ < "2.6" else {"device_id": torch.device("cuda", RANK)}
    group = dist.new_group(backend="cpu:gloo,cuda:nccl", **bound)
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


def reductions_of_every_form(operation):
    """Functions of a tensor with four values. Each gives a result, and which of the reduced values that should be."""
    world, whole, part = dist.group.WORLD, slice(4), slice(2 * RANK, 2 * RANK + 2)

    def in_place(call, where=whole):
        return lambda x: (call(x), (x, where))[1]

    def scattering(call):
        def run(x):
            out, before = x.detach()[:2].clone(), x.tolist()
            call(out, x)
            assert x.tolist() == before
            return out, part

        return run

    def coalesced(call):
        def run(*tensors):
            with dist._coalescing_manager(world):
                call(*tensors, op=operation)

        return run

    return [
        in_place(lambda x: dist.all_reduce(x, operation)),
        in_place(lambda x: dist.all_reduce(x, operation, async_op=True).wait()),
        in_place(lambda x: world.allreduce(op=operation, tensor=x).wait()),
        in_place(coalesced(dist.all_reduce)),
        in_place(lambda x: dist.reduce(x, 1, operation), whole if RANK else None),
        in_place(lambda x: world.reduce(x, 1, operation).wait(), whole if RANK else None),
        scattering(lambda out, x: dist.reduce_scatter_tensor(out, x, operation)),
        scattering(lambda out, x: dist.reduce_scatter(out, list(x.chunk(2)), operation)),
        scattering(lambda out, x: world.reduce_scatter(input=list(x.chunk(2)), output=out, op=operation).wait()),
        scattering(coalesced(dist.reduce_scatter_tensor)),
    ]


def reduces(operation, dtype, rows, expected):
    for form in reductions_of_every_form(operation):
        x = torch.tensor(rows[RANK], dtype=dtype, device="cuda", requires_grad=dtype.is_floating_point)
        result, where = form(x)
        assert result.tolist() == (expected[where] if where else rows[RANK]), (dtype, result)
        assert result.grad_fn is None and x._version == 0


def check_average():
    for dtype in (torch.float, torch.bfloat16, torch.half, torch.double):
        reduces(dist.ReduceOp.AVG, dtype, [[1, 2, 3, 4], [3, 2, 0, -8]], [2, 2, 1.5, -2])
    reduces(dist.ReduceOp.AVG, torch.half, [[49152] * 4] * 2, [49152] * 4)
    reduces(dist.ReduceOp.AVG, torch.long, [[1, 2, 3, -4], [3, 2, 0, 1]], [2, 2, 1, -1])


def check_averaging_leaves_gradients_alone():
    weight = torch.zeros((), device="cuda", requires_grad=True)
    loss = (3 * weight).exp()  # Its backward pass reads the result, and checks that result's version.
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    loss.backward()
    assert weight.grad.item() == 3
    with torch.inference_mode():
        metric = mine(1)
    dist.all_reduce(metric, dist.ReduceOp.AVG)
    assert metric.item() == 1.5


def check_functional_average():
    from torch.distributed import _functional_collectives as functional

    assert functional.all_reduce(mine(1).long() * 3, "avg", dist.group.WORLD).tolist() == [4]
    assert functional.all_reduce(mine(1).half() * 24576, "avg", dist.group.WORLD).tolist() == [36864]


def check_a_factor_before_the_sum():
    for dtype in (torch.float, torch.bfloat16, torch.double):
        for factor in (0.5 + RANK, torch.tensor([0.5 + RANK], dtype=dtype, device="cuda")):
            reduces(dist._make_nccl_premul_sum(factor), dtype, [[2, 4, 6, 8], [2, 0, 2, -2]], [4, 2, 6, 1])


def check_types_that_hccl_does_not_reduce():
    reduces(dist.ReduceOp.PRODUCT, torch.bfloat16, [[1, 2, 3, 4], [3, 2, 0, -8]], [3, 4, 0, -32])
    reduces(dist.ReduceOp.SUM, torch.uint8, [[1, 2, 3, 200], [3, 2, 0, 100]], [4, 4, 3, 44])
    reduces(dist.ReduceOp.MIN, torch.bool, [[1, 1, 0, 0], [1, 0, 1, 0]], [1, 0, 0, 0])


def check_fsdp2_with_a_divide_factor():
    layer = fully_shard(nn.Linear(4, 4, bias=False).cuda())
    (getattr(layer, "set_gradient_divide_factor", None) or layer.set_reduce_scatter_divide_factor)(8.0)
    layer(torch.ones(1, 4, device="cuda")).sum().backward()
    assert layer.weight.grad.full_tensor().unique().tolist() == [2 / 8]


def check_random_operators_on_a_dtensor():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cuda", (2,))
    for placement, ranks_agree in ((Shard(0), False), (Replicate(), True)):
        x = distribute_tensor(torch.ones(2, 256), mesh, [placement])
        for draw in (lambda x: nn.functional.dropout(x, 0.5), lambda x: torch.empty_like(x).normal_()):
            first, second = draw(x).to_local(), draw(x).to_local()
            drawn = [torch.empty_like(first) for _ in range(2)]
            dist.all_gather(drawn, first)
            assert torch.equal(*drawn) == ranks_agree and not torch.equal(first, second)
        out = nn.functional.dropout(x.requires_grad_(), 0.75)
        out.sum().backward()
        assert out.to_local().unique().tolist() == [0, 4] and torch.equal(x.grad.to_local(), out.to_local())


def check_composite_operators_on_a_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh, whole = init_device_mesh("cuda", (2,)), torch.arange(8.0).view(4, 2) / 3
    for function in (
        lambda x: x.repeat_interleave(2, 1),
        lambda x: nn.functional.dropout(x, 1.0),
        lambda x: x.to(x.device, torch.bfloat16),
        lambda x: x.to(dtype=torch.float16, device="cpu"),
        lambda x: x.to(torch.float32, False, True),
        lambda x: x.type(torch.float16),
        lambda x: x.double(),
    ):
        x, reference = distribute_tensor(whole, mesh, [Shard(0)]).requires_grad_(), whole.clone().requires_grad_()
        out, expected = function(x), function(reference)
        out.backward(out.detach()), expected.backward(expected.detach())
        # Compat: torch < 2.8. In inference mode its DTensor lacks most composite operators, on any device.
        with torch.inference_mode() if torch.__version__ >= "2.8" else torch.no_grad():
            inferred = function(distribute_tensor(whole, mesh, [Shard(0)])).to_local()
        assert out is not x
        for local, wanted in ((out.to_local(), expected), (inferred, expected), (x.grad.to_local(), reference.grad)):
            torch.testing.assert_close(local.cpu(), wanted.chunk(2)[RANK])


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
