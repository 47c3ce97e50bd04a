"""Three ranks of bare torch_npu: each collective against the same arithmetic on the CPU."""

import os

import pytest
import torch
import torch.distributed as dist
import torch_npu  # noqa: F401

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS = range(SIZE)


def of(rank, *shape, dtype=torch.float):
    """What `rank` holds."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def same(actual, expected):
    assert actual.is_npu
    torch.testing.assert_close(actual.cpu(), expected, atol=0, rtol=0)


def reductions():
    folds = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin, "PRODUCT": torch.prod}
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.float):
        for name, fold in folds.items():
            mine = of(RANK, 7, dtype=dtype).npu()
            if name == "PRODUCT" and dtype in (torch.int16, torch.bfloat16):
                with pytest.raises(RuntimeError, match=r"HCCL does not support HcclAllReduce\(7 \w+16, PRODUCT\)"):
                    dist.all_reduce(mine, dist.ReduceOp.PRODUCT)
                continue
            dist.all_reduce(mine, getattr(dist.ReduceOp, name))
            same(mine, fold(torch.stack([of(rank, 7) for rank in RANKS]), 0).to(dtype))
    with pytest.raises(RuntimeError, match="kDouble"):
        dist.all_reduce(torch.ones(2, dtype=torch.double).npu())
    mine = of(RANK, 5).npu()
    dist.reduce(mine, 1)
    same(mine, sum(of(rank, 5) for rank in RANKS) if RANK == 1 else of(RANK, 5))
    part = torch.empty(2, device="npu")
    dist.reduce_scatter_tensor(part, of(RANK, 2 * SIZE).npu())
    same(part, sum(of(rank, 2 * SIZE) for rank in RANKS).chunk(SIZE)[RANK])


def rounding():
    """Every 16-bit pattern, added to two others."""
    patterns = torch.arange(-(2**15), 2**15).short()
    for dtype in (torch.half, torch.bfloat16):
        parts = [patterns.roll(rank * 777).view(dtype) for rank in RANKS]
        mine = parts[RANK].npu()
        dist.all_reduce(mine)
        torch.testing.assert_close(mine.cpu(), sum(parts), atol=0, rtol=0, equal_nan=True)


def moves():
    mine = of(RANK, 3).double().npu()
    dist.broadcast(mine, 2)
    same(mine, of(2, 3).double())
    parts = [torch.empty(3, device="npu") for _ in RANKS]
    dist.all_gather(parts, of(RANK, 3).npu())
    same(torch.stack(parts), torch.stack([of(rank, 3) for rank in RANKS]))
    part = torch.empty(3, device="npu")
    dist.scatter(part, [of(rank, 3).npu() for rank in RANKS] if RANK == 1 else None, 1)
    same(part, of(RANK, 3))
    out = torch.empty(2 * SIZE, device="npu")
    dist.all_to_all_single(out, of(RANK, 2 * SIZE).npu())
    same(out, torch.cat([of(rank, 2 * SIZE).chunk(SIZE)[RANK] for rank in RANKS]))
    objects = [None] * SIZE
    dist.all_gather_object(objects, "x" * RANK)
    assert objects == ["x" * rank for rank in RANKS]


def uneven():
    sizes = [rank + 1 for rank in RANKS]
    parts = [torch.empty(size, device="npu") for size in sizes]
    dist.all_gather(parts, of(RANK, RANK + 1).npu())
    same(torch.cat(parts), torch.cat([of(rank, rank + 1) for rank in RANKS]))
    part = torch.empty(RANK + 1, device="npu")
    dist.reduce_scatter(part, [chunk.npu() for chunk in of(RANK, sum(sizes)).split(sizes)])
    same(part, sum(of(rank, sum(sizes)) for rank in RANKS).split(sizes)[RANK])
    out = torch.empty(SIZE * (RANK + 1), device="npu")
    dist.all_to_all_single(out, of(RANK, sum(sizes)).npu(), [RANK + 1] * SIZE, sizes)
    same(out, torch.cat([of(rank, sum(sizes)).split(sizes)[RANK] for rank in RANKS]))


def between_pairs():
    before, after = (RANK - 1) % SIZE, (RANK + 1) % SIZE
    got = torch.empty(4, device="npu")
    ring = [dist.P2POp(dist.irecv, got, before), dist.P2POp(dist.isend, of(RANK, 4).npu(), after)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(got, of(before, 4))
    pair = dist.new_group([0, 2])
    if RANK != 1:
        mine = of(RANK, 4).npu()
        dist.all_reduce(mine, group=pair)
        same(mine, of(0, 4) + of(2, 4))
    if RANK == 0:
        dist.send(of(9, 4).npu(), 1)
    if RANK == 1:
        dist.recv(got, 0)
        same(got, of(9, 4))


def disagreement():
    with pytest.raises(RuntimeError, match=r"(?s)inconsistent between ranks.*HcclAllReduce\(4 float32, SUM\)"):
        dist.all_reduce(torch.ones(4 if RANK == 1 else 3, device="npu"))


torch.npu.set_device(RANK)
dist.init_process_group("hccl")
for check in (reductions, rounding, moves, uneven, between_pairs, disagreement):
    check()
print(f"rank {RANK} is done")
