"""The launches of one Megatron Core layer in training: its default layers, and the local ones that need no stand-in.

    npu-compat run --emulate=1 -- python benchmarks/megatron_layer.py

It needs megatron-core and Triton. A layer's work is that of two layers minus that of one, in bf16, for two rows of 128
tokens, after a warm-up. A launch is one operator call that reaches the emulated CANN. These are counts, and say nothing
of speed.
"""

import collections
import contextlib
import warnings

import npu_compat  # noqa: F401

# isort: split
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

from npu_compat.emulator import counters
from npu_compat.kernels import checked

LLAMA = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
LLAMA |= {"add_bias_linear": False, "num_query_groups": 2}
EXPERTS = {"num_moe_experts": 8, "moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall"}
MODELS = {"GPT-2": {}, "Llama": LLAMA, "Mixtral": LLAMA | EXPERTS}
FUSED = ("fusion_attention", "rms_norm", "layer_norm", "rotary_mul", "swiglu", "gelu", "grouped_matmul")


def launches(layers, is_default, options):
    experts = options.get("num_moe_experts")
    config = TransformerConfig(
        num_layers=layers,
        hidden_size=128,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        gradient_accumulation_fusion=is_default,
        apply_rope_fusion=is_default,
        **options,
    )
    if is_default:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(experts, moe_grouped_gemm=bool(experts))
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(experts, normalization=config.normalization)
    positions = "rope" if options else "learned_absolute"
    model = GPTModel(config, spec, 64, 128, position_embedding_type=positions).cuda().bfloat16()
    for parameter in model.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    tokens, hidden = torch.randint(64, (2, 128)).cuda(), torch.ones(1, 1, 128, 128).triu(1).bool().cuda()
    for _ in range(2):
        counters().reset()
        model(tokens, tokens, hidden).sum().backward()
        for parameter in model.parameters():  # Megatron's DistributedDataParallel does this in a hook.
            if parameter.grad is not None:
                parameter.main_grad.add_(parameter.grad)
                parameter.grad = None
    return collections.Counter(counters().calls)


def main():
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    print("| Layer | Megatron's layers | Launches | Host waits | Fused operators |\n|---|---|--:|--:|---|")
    for name, options in MODELS.items():
        for is_default in False, True:
            with contextlib.nullcontext() if is_default else checked.suspended():
                calls = launches(2, is_default, options) - launches(1, is_default, options)
            waits, fused = calls.pop("host_sync", 0), [each for each in FUSED if any(each in call for call in calls)]
            total = calls.total() + calls["matmul_backward"] + calls["linear_backward"]  # Those are two products each.
            way = "default" if is_default else "local, with no fusion"
            print(f"| {name} | {way} | {total} | {waits} | {', '.join(fused)} |")


main()
