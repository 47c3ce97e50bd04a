"""Collectives over all cards, in a group that was asked for as "nccl"."""

from __future__ import annotations

import copy

import torch
import torch.distributed as dist
from torch import Tensor

from npu_compat.selftest.checks.common import Setting, Yields, half_dtype, measure, random


def _of_every_rank(dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """All ranks' data, which each can make from the same seed, and this rank's on the card. Its sums are exact."""
    ranks = dist.get_world_size()
    everyone = torch.randint(-7, 8, (ranks, ranks * 257)).to(dtype)
    return everyone, everyone[dist.get_rank()].to("cuda")


def all_reduce(setting: Setting) -> Yields:
    for dtype in dict.fromkeys((torch.float32, torch.float16, half_dtype(), torch.int32)):
        everyone, ours = _of_every_rank(dtype)
        dist.all_reduce(ours)
        yield measure(f"SUM of {dtype}", ours, everyone.double().sum(0), 0)
    for name, reference in (("MAX", torch.amax), ("MIN", torch.amin), ("AVG", torch.mean)):
        everyone, ours = _of_every_rank()
        dist.all_reduce(ours, getattr(dist.ReduceOp, name))
        yield measure(name, ours, reference(everyone.double(), 0), 1e-6)  # type: ignore[operator]


def float64_sum(setting: Setting) -> Yields:
    everyone = _of_every_rank()[0].double() + 2.0**40
    ours = everyone[dist.get_rank()].to("cuda")
    dist.all_reduce(ours)
    yield measure("SUM", ours, everyone.sum(0), 0)


def broadcast(setting: Setting) -> Yields:
    everyone, ours = _of_every_rank()
    dist.broadcast(ours, len(everyone) - 1)
    yield measure("from the last rank", ours, everyone[-1], 0)


def all_gather(setting: Setting) -> Yields:
    everyone, ours = _of_every_rank()
    parts = [torch.empty_like(ours) for _ in everyone]
    dist.all_gather(parts, ours)
    yield measure("parts", torch.stack(parts), everyone, 0)


def reduce_scatter(setting: Setting) -> Yields:
    everyone, ours = _of_every_rank()
    parts = list(ours.chunk(len(everyone)))
    share = torch.empty_like(parts[0])
    dist.reduce_scatter(share, parts)
    yield measure("share", share, everyone.sum(0).chunk(len(everyone))[dist.get_rank()], 0)


def all_to_all(setting: Setting) -> Yields:
    everyone, ours = _of_every_rank()
    received = torch.empty_like(ours)
    dist.all_to_all_single(received, ours)
    yield measure("parts", received, everyone.chunk(len(everyone), 1)[dist.get_rank()].flatten(), 0)


def send_recv(setting: Setting) -> Yields:
    """Rank 0's data goes round the ring."""
    everyone, ours = _of_every_rank()
    rank, ranks = dist.get_rank(), len(everyone)
    received = torch.empty_like(ours)
    if rank == 0:
        dist.send(ours, 1)
    dist.recv(received, (rank - 1) % ranks)
    if rank != 0:
        dist.send(received, (rank + 1) % ranks)
    yield measure("data", received, everyone[0], 0)


def ddp(setting: Setting) -> Yields:
    batches, model = random(dist.get_world_size(), 8, 16, dtype=torch.float32), torch.nn.Linear(16, 4)
    reference = copy.deepcopy(model).double()
    reference(batches.double()).square().mean().backward()
    wrapped = torch.nn.parallel.DistributedDataParallel(model.to("cuda"), device_ids=[torch.cuda.current_device()])
    wrapped(batches[dist.get_rank()].to("cuda")).square().mean().backward()
    assert reference.weight.grad is not None
    yield measure("averaged gradient", model.weight.grad, reference.weight.grad, 2e-3)
