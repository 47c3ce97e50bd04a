"""Hybrid models train packed under DDP, FSDP, FSDP2 and ZeRO-3, with the losses of separate samples on the CPU."""

import os
import warnings

import torch
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import npu_compat  # noqa: F401
from support import close

warnings.filterwarnings("error", "npu_compat.*switched off")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "use_cache": False}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
DELTA |= {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16, "attn_layer_indices": [1]}
CONFIGS = [transformers.Qwen3NextConfig(**SIZES, **DELTA), transformers.BambaConfig(**SIZES, **MAMBA)]
LENGTHS, RATE = [7, 2, 11], 0.1
TOKENS = torch.randint(64, (1, sum(LENGTHS)), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


def built(config, attention):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        config.from_dict(config.to_dict()), attn_implementation=attention
    )


def checkpointed(config):
    model = built(config, "npu_fused").cuda()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def packed(model):
    return model(TOKENS.cuda(), position_ids=POSITIONS.cuda()).logits


def apart(model):
    return torch.cat([model(sample).logits for sample in TOKENS.split(LENGTHS, 1)], 1)


def losses(model, logits_of, step=None):
    """Both ranks have the same batch, so their mean gradient is that of one process."""
    optimizer, found = torch.optim.SGD(model.parameters(), RATE), []
    for _ in range(3):
        logits = logits_of(model)[0]
        found.append(loss := torch.nn.functional.cross_entropy(logits, TOKENS[0].to(logits.device)))
        if step:
            step(loss)
        else:
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    return torch.stack(found)


def each_layer_sharded(model):
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


expected = [losses(built(config, "eager"), apart) for config in CONFIGS]
for config, wanted in zip(CONFIGS, expected, strict=True):
    for distribute in (DistributedDataParallel, FullyShardedDataParallel, each_layer_sharded):
        close(losses(distribute(checkpointed(config)), packed), wanted, 1e-3)

import deepspeed  # noqa: E402  # It patches nn.Module, so it comes last.

ZERO = {
    "stage": 3,
    "stage3_param_persistence_threshold": 0,
    "reduce_bucket_size": 1e4,
    "stage3_prefetch_bucket_size": 0,
}
SETTINGS = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": ZERO, "gradient_clipping": 0}
for config, wanted in zip(CONFIGS, expected, strict=True):
    model = built(config, "npu_fused").cuda()
    engine = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        config=SETTINGS | {"zero_allow_untested_optimizer": True},
    )[0]
    close(losses(engine, packed, lambda loss, engine=engine: (engine.backward(loss), engine.step())), wanted, 1e-3)
torch.distributed.destroy_process_group()
