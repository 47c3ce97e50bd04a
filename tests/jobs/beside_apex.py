"""Prints what some libraries choose and compute. A test runs it with and without apex and transformer_engine."""

import contextlib
import json
import os
import sys

import npu_compat  # noqa: F401

# isort: split
import torch

with contextlib.suppress(ImportError):  # A stand-in that is imported already is the hardest to keep out of sight.
    import apex  # noqa: F401
    import transformer_engine  # noqa: F401


def trained(model, loss_of, autocast=torch.bfloat16):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        with torch.autocast("cuda", autocast, enabled=bool(autocast)):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return [losses, sorted({type(each).__name__ for each in model.modules()})]


def failure_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (ImportError, ValueError) as error:
        return type(error).__name__
    raise AssertionError(f"{function} did not fail")


def join_one_rank():
    os.environ["LOCAL_RANK"] = "0"
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)


def t5():
    import transformers

    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=16, num_layers=1, dropout_rate=0.0)
    return transformers.T5EncoderModel(config).cuda()


def t5_loss(model):
    return model(input_ids=torch.arange(8, device="cuda")[None]).last_hidden_state.exp().mean()


def of_transformers():
    from transformers.utils import is_apex_available

    return [is_apex_available(), trained(t5(), t5_loss)]


def of_accelerate():
    from accelerate import Accelerator, utils

    answers = utils.is_transformer_engine_available(), utils.is_fp8_available()
    return [*map(bool, answers), Accelerator().mixed_precision]


def of_peft():
    import peft

    return trained(peft.get_peft_model(t5(), peft.LoraConfig(r=2, target_modules=["q", "v"])), t5_loss)


def of_lightning():
    from lightning.fabric import Fabric

    return failure_of(Fabric, precision="transformer-engine", devices=1)


def of_deepspeed():
    import deepspeed

    join_one_rank()
    model = torch.nn.Linear(8, 8)
    config = {"train_batch_size": 2, "fp16": {"enabled": True, "loss_scale": 8}}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    for _ in range(2):
        loss = engine(torch.ones(2, 8, device="cuda").half()).square().mean()
        engine.backward(loss)
        engine.step()
    return [type(engine.optimizer).__name__, loss.item()]


def of_timm():
    import timm.layers
    import timm.utils.cuda

    timm.layers.set_fast_norm()
    model = torch.nn.Sequential(timm.layers.LayerNorm(16), timm.layers.RmsNorm(16)).cuda()
    return [timm.utils.cuda.has_apex, trained(model, lambda norms: norms(torch.randn(4, 16).cuda()).exp().mean())]


def of_megatron():
    """Its local layers. Their classes differ once apex can be imported, as on CUDA, so only the losses count."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    join_one_rank()
    parallel_state.initialize_model_parallel()
    tokens, hidden, losses = torch.arange(8).cuda()[None], torch.ones(1, 1, 8, 8).triu(1).bool().cuda(), []
    for normalization in "LayerNorm", "RMSNorm":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
        config = TransformerConfig(**sizes, normalization=normalization, bf16=True, params_dtype=torch.bfloat16)
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
        for each in spec, gpt_layer_specs.get_gpt_layer_local_spec():
            model = GPTModel(config, each, 32, 8).cuda().bfloat16()
            losses += trained(model, lambda gpt: gpt(tokens, tokens, hidden, labels=tokens).mean(), None)[0]
    return losses


results = {"apex": "apex" in sys.modules, "transformer_engine": "transformer_engine" in sys.modules}
for library in sys.argv[1:]:
    torch.manual_seed(0)
    results[library] = globals()[f"of_{library}"]()
print(json.dumps(results))
