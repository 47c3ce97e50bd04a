"""Attention split over two ranks, written for CUDA, against the whole of it on the CPU."""

import npu_compat  # noqa: F401  # isort: skip
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from flash_attn.utils import distributed as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import _attention, context_parallel

from npu_compat.emulator import counters
from support import close

RANK = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
mesh = init_device_mesh("cuda", (2,))
torch.manual_seed(0)
WHOLE = [torch.randn(1, heads, 32, 16) for heads in (4, 2, 2, 4)]


def attention_and_gradients(q, k, v, grad, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = F.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
    return [out, *torch.autograd.grad(out, inputs, grad)]


def context_parallelism(is_causal, rotation):
    _attention.set_rotate_method(rotation)
    _attention._cp_options.enable_load_balance = is_causal
    buffers = [tensor.cuda() for tensor in (*WHOLE, torch.arange(32))]
    counters().reset()
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2, 2, 2, 2, 0]):
        results, tokens = attention_and_gradients(*buffers[:4], is_causal=is_causal), buffers[4].cpu()
        assert len(tokens) == 16 and len(counters().launches) == 2
        with torch.inference_mode():
            results.append(F.scaled_dot_product_attention(*buffers[:3], is_causal=is_causal, enable_gqa=True))
    expected = attention_and_gradients(*WHOLE, is_causal=is_causal)
    for actual, whole in zip(results, [*expected, expected[0]], strict=True):
        close(actual, whole[:, :, tokens])


def tensor_parallelism():
    sharded = [distribute_tensor(tensor.cuda(), mesh, [Shard(1)]) for tensor in WHOLE]
    results = attention_and_gradients(*sharded, is_causal=True)
    for actual, whole in zip(results, attention_and_gradients(*WHOLE, is_causal=True), strict=True):
        close(actual.to_local(), whole.chunk(2, 1)[RANK])


def flash_attn_collectives():
    x, weights = torch.full((2, 1), RANK + 1.0, device="cuda", requires_grad=True), torch.arange(4.0).cuda()[:, None]
    for name, out, slope in (
        ("all_gather", [1, 1, 2, 2], [4 * RANK, 4 * RANK + 2]),
        ("reduce_scatter", [3], [0, 1]),
        ("all_reduce", [3, 3], [0, 1]),
    ):
        result = getattr(collectives, name)(x * 1, dist.group.WORLD)
        (grad,) = torch.autograd.grad(result, x, weights[: len(result)] + RANK * (name == "reduce_scatter"))
        assert (result.flatten().tolist(), grad.flatten().tolist()) == (out, slope), name
    layer = torch.nn.Linear(1, 1).cuda()
    layer.weight._shared_params = layer.bias._sequence_parallel = True
    torch.nn.init.constant_(layer.weight, RANK + 5)
    layer(x).sum().backward()
    collectives.sync_shared_params(layer, dist.group.WORLD)
    collectives.allreduce_sequence_parallel_grad(layer, dist.group.WORLD)
    assert (layer.weight.item(), layer.bias.grad.item(), layer.weight.grad.item()) == (5, 4, 2 * RANK + 2)


context_parallelism(True, "allgather")
context_parallelism(True, "alltoall")
context_parallelism(False, "allgather")
tensor_parallelism()
flash_attn_collectives()
dist.destroy_process_group()
