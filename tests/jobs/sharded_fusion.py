"""A mixture of experts under FSDP, FSDP2, tensor parallelism and ZeRO-3, against one process on the CPU."""

import copy
import os
import warnings

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import npu_compat
from fusion_support import WIDTH, Block, card_calls
from support import close
from tiny_transformers import TEXT, text

warnings.filterwarnings("error", "npu_compat.*switched off")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
SIZES = TEXT | {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TOKENS, RATE = text(2, 6), 0.1


def mixture():
    torch.manual_seed(0)
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, use_cache=False))


def losses(model, tokens, step=None):
    """Both ranks have the same batch, so their mean gradient is that of one process."""
    optimizer, found = torch.optim.SGD(model.parameters(), RATE), []
    for _ in range(3):
        found.append(loss := model(tokens, labels=tokens).loss)
        if step:
            step(loss)
        else:
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    return torch.stack(found)


def trains_fused(model, step=None):
    with card_calls() as calls:
        close(losses(model, TOKENS.cuda(), step), losses(mixture(), TOKENS))
    assert all(calls[name] for name in ("npu_rms_norm", "npu_rotary_mul", "npu_swiglu")), npu_compat.report()["fusions"]


trains_fused(FullyShardedDataParallel(mixture().cuda()))

model = mixture().cuda()
fully_shard(model.model.layers[0])
trains_fused(fully_shard(model))

torch.manual_seed(0)
block, x = Block(), torch.randn(2, 4, WIDTH)
plan = {"gate": ColwiseParallel(use_local_output=False), "up": ColwiseParallel(use_local_output=False)}
mesh, ours = init_device_mesh("cuda", (2,)), copy.deepcopy(block).cuda()
parallelize_module(ours.mlp, mesh, plan | {"down": RowwiseParallel()})
close(ours(x.cuda()), block(x))
parallelize_module(ours.norm, mesh, SequenceParallel())
close(ours.norm(x.chunk(2, 1)[mesh.get_rank()].cuda()).redistribute(mesh, [Replicate()]).to_local(), block.norm(x))

import deepspeed  # noqa: E402  # It patches nn.Module, so it comes last.

zero = {
    "stage": 3,
    "stage3_param_persistence_threshold": 0,
    "reduce_bucket_size": 1e4,
    "stage3_prefetch_bucket_size": 0,
}
config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "gradient_clipping": 0}
model = mixture()
optimizer = torch.optim.SGD(model.parameters(), RATE)
engine = deepspeed.initialize(
    model=model, optimizer=optimizer, config=config | {"zero_allow_untested_optimizer": True}
)[0]
trains_fused(engine, lambda loss: (engine.backward(loss), engine.step()))
torch.distributed.destroy_process_group()
