"""Megatron Core on two cards, under each kind of parallelism in turn, against a plain float32 loop.

The first argument is a folder for a checkpoint. Any others choose among the checks by name.
"""

import functools
import os
import re
import sys

import npu_compat  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from transformer_engine_torch import thd_get_partitioned_indices

import plain_gpt
import te_reference
from gradient_check import on_both, same_with_gradients
from npu_compat.emulator import counters
from support import close

LR, EPS, LENGTH, PACKED = 0.01, 1e-4, 16, (4, 12, 8, 8)
DATA = torch.randint(64, (4, LENGTH + 1), generator=torch.Generator().manual_seed(1))
# These are the defaults of pretrain_gpt.py, which differ from those of Megatron Core's config.
SCRIPT_DEFAULTS = dict.fromkeys(
    ("gradient_accumulation_fusion", "apply_rope_fusion", "bias_activation_fusion", "bias_dropout_fusion"), True
)
LOCAL_NAMES = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def own_part(weights, name, parameter, config):
    """This rank's part of the plain model's weight."""
    first_layer, first_expert = parallel_state.get_pipeline_model_parallel_rank(), 0
    if config.num_moe_experts:
        first_expert = parallel_state.get_expert_model_parallel_rank() * config.num_moe_experts // 2
    name = re.sub(r"(?<=layers\.)\d+", lambda match: str(int(match[0]) + first_layer), name)
    name = re.sub(r"(?<=weight)\d+", lambda match: str(int(match[0]) + first_expert), name)
    for local, fused in LOCAL_NAMES.items():
        name = name if name in weights else name.replace(local, fused)
    whole = weights[name]
    if whole.shape == parameter.shape:
        return whole
    halves = whole.chunk(2) if "linear_fc1" in name else [whole]  # The gate and the value are shared out separately.
    return torch.cat([half.chunk(2, parameter.partition_dim)[dist.get_rank()] for half in halves])


class Run:
    def __init__(self, dtype=torch.float32, is_local=False, is_packed=False, **options):
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**{name: options[name] for name in options if "parallel_size" in name})
        model_parallel_cuda_manual_seed(0)
        precision = {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
        self.is_packed, experts = is_packed, options.get("num_moe_experts")
        self.config = config = TransformerConfig(
            num_layers=2,
            hidden_size=64,
            ffn_hidden_size=32,
            num_attention_heads=plain_gpt.HEADS,
            num_query_groups=plain_gpt.GROUPS,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            pipeline_dtype=dtype,
            deallocate_pipeline_outputs=True,
            finalize_model_grads_func=finalize_model_grads,
            **precision,
            **SCRIPT_DEFAULTS,
            **options,
        )
        if is_local:  # The spec is not told of the RMS norm, which Megatron allows only without apex.
            spec = gpt_layer_specs.get_gpt_layer_local_spec()
        else:
            spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(experts, moe_grouped_gemm=bool(experts))
        ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
        self.core = model = GPTModel(config, spec, 64, LENGTH, *ends, position_embedding_type="rope").cuda()
        model.model_type = ModelType.encoder_or_decoder
        self.weights = plain_gpt.random_weights(experts=experts or 0)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(own_part(self.weights, name, parameter, config))
        sharing = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        model = model if dtype == torch.float32 else Float16Module(config, model)
        self.model = DistributedDataParallel(config, sharing, model)
        loss_scale = 64.0 if dtype == torch.float16 else None
        settings = OptimizerConfig(
            lr=LR, adam_eps=EPS, use_distributed_optimizer=True, loss_scale=loss_scale, **precision
        )
        self.optimizer = get_megatron_optimizer(settings, [self.model])
        config.grad_scale_func = self.optimizer.scale_loss

    def forward(self, microbatches, model):
        rows, packing = next(microbatches).cuda(), None
        tokens, labels = rows[:, :-1], rows[:, 1:]
        lengths = PACKED if self.is_packed else [LENGTH]
        bounds = torch.tensor([0, *lengths], dtype=torch.int32).cumsum(0, dtype=torch.int32).cuda()
        if self.is_packed:
            tokens, labels = tokens.reshape(1, -1), labels.reshape(1, -1)
            packing = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=max(PACKED), max_seqlen_kv=max(PACKED))
        ranks, rank = self.config.context_parallel_size, parallel_state.get_context_parallel_rank()
        own = thd_get_partitioned_indices(bounds, tokens.shape[1], ranks, rank)
        losses = model(tokens[:, own], None, None, labels=labels[:, own], packed_seq_params=packing)
        count = torch.tensor(own.numel() * len(tokens), dtype=torch.int32, device="cuda")
        return losses, lambda losses: (losses.sum(), count, {"loss": losses.mean().detach()})

    def step(self):
        """The loss and the gradient norm."""
        rows = DATA.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=self.forward,
            data_iterator=iter(rows.split(2)),
            model=self.model,
            num_microbatches=len(rows) // 2,
            seq_length=LENGTH,
            micro_batch_size=2,
            forward_only=False,
        )
        is_updated, norm, _ = self.optimizer.step()
        totals = torch.tensor([sum(report["loss"].item() for report in reports), len(reports)]).float().cuda()
        dist.all_reduce(totals)
        assert is_updated
        return [(totals[0] / totals[1]).item(), float(norm)]

    def sharded_state(self, is_loading=False):
        state = self.core.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        return {"model": state, "optimizer": self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}


def trains_as_the_plain_loop(dtype=torch.float32, **options):
    run = Run(dtype, **options)
    lengths = PACKED * 2 if run.is_packed else LENGTH
    batch = list(zip(DATA[:, :-1].flatten().split(lengths), DATA[:, 1:].flatten().split(lengths), strict=True))
    expected = torch.tensor(plain_gpt.train(run.weights, [batch] * 3, LR, EPS))
    counters().reset()
    actual = torch.tensor([run.step() for _ in expected])
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-3 if dtype == torch.float32 else 1e-2)
    fused = {"npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu", "npu_swiglu_backward"}
    fused |= {"npu_grouped_matmul"} if run.config.num_moe_experts else set()
    assert options.get("is_local") or fused <= set(counters().calls), fused - set(counters().calls)
    return run


def resumes_with_the_same_losses():
    first = trains_as_the_plain_loop(torch.bfloat16)
    state = first.sharded_state()
    del state["model"]["decoder.final_layernorm._extra_state"]  # A run without transformer_engine saves none.
    dist_checkpointing.save(state, sys.argv[1])
    expected = [first.step() for _ in range(2)]
    second = Run(torch.bfloat16)
    loaded = dist_checkpointing.load(second.sharded_state(is_loading=True), sys.argv[1])
    second.core.load_state_dict(loaded["model"])
    second.optimizer.load_state_dict(loaded["optimizer"])
    torch.testing.assert_close([second.step() for _ in range(2)], expected, atol=0, rtol=0)


def shared_attention_with_padding_windows_and_sinks():
    lengths, room = (5, 0, 16, 1), (8, 4, 16, 4)
    real, padded = (torch.tensor([0, *each]).cumsum(0).int().cuda() for each in (lengths, room))
    own = thd_get_partitioned_indices(padded, sum(room), 2, dist.get_rank()).cpu()
    for mask_type, window in ("padding", None), ("padding_causal", None), ("padding_causal", (2, 0)):
        torch.manual_seed(0)
        _, (*whole, sinks) = on_both(torch.randn(32, 4, 16), *torch.randn(2, 32, 2, 16), torch.zeros(4))
        parts = zip(lengths, *(each.split(room) for each in whole), strict=True)
        outputs = [te_reference.attention(*(t[:n] for t in qkv), mask_type, window, sinks=sinks) for n, *qkv in parts]
        padding = [torch.zeros(size - length, 64) for length, size in zip(lengths, room, strict=True)]
        expected = torch.cat([each for pair in zip(outputs, padding, strict=True) for each in pair])
        layer = te.DotProductAttention(
            4, 16, 2, window_size=window, cp_group=dist.group.WORLD, softmax_type="learnable"
        )
        ours, _ = on_both(*(each.detach()[own] for each in whole))
        actual = layer(*ours, None, "thd", real, real, padded, padded, attn_mask_type=mask_type)
        for output in actual, expected:
            output.square().sum().backward()
        dist.all_reduce(layer.softmax_offset.grad)
        close(layer.softmax_offset.grad, sinks.grad, 1e-3)
        for one, other in (actual, expected), *((a.grad, b.grad) for a, b in zip(ours, whole, strict=True)):
            close(one, other[own], 1e-3)


def tensor_parallel_biases_and_loss():
    """A column and a row layer with biases and no sequence parallelism, then the loss over a shared vocabulary."""
    torch.manual_seed(0)
    rank, labels = dist.get_rank(), torch.tensor([[0, 7, 3]])
    (x, *_), (wide, first, bias, second, last) = on_both(*map(torch.randn, [(1, 3, 8), (6, 8), (6,), (8, 6), (8,)]))
    column, row = (
        te.Linear(*sizes, tp_group=dist.group.WORLD, parallel_mode=mode)
        for sizes, mode in (((8, 6), "column"), ((6, 8), "row"))
    )
    column.load_state_dict({"weight": first.chunk(2)[rank], "bias": bias.chunk(2)[rank]})
    row.load_state_dict({"weight": second.chunk(2, 1)[rank], "bias": last})
    expected = (wide @ first.T + bias) @ second.T + last
    same_with_gradients(row(column(x).mul_(1)), expected, [x, row.bias], [wide, last])
    actual = te.parallel_cross_entropy(x.chunk(2, -1)[rank], labels.cuda(), 0.1, dist_process_group=dist.group.WORLD)
    losses = torch.nn.functional.cross_entropy(wide.mT, labels, label_smoothing=0.1, reduction="none")
    close(actual, losses)
    ours, theirs = torch.autograd.grad(actual.sum(), x)[0], torch.autograd.grad(losses.sum(), wide)[0]
    close(ours.chunk(2, -1)[rank], theirs.chunk(2, -1)[rank])


training = functools.partial(functools.partial, trains_as_the_plain_loop)
EXPERTS = {
    "num_moe_experts": 4,
    "moe_router_topk": plain_gpt.TOP_K,
    "moe_grouped_gemm": True,
    "moe_permute_fusion": True,
}
CHECKS = {
    "tensor and sequence": training(tensor_model_parallel_size=2, sequence_parallel=True),
    "pipeline": training(torch.float16, pipeline_model_parallel_size=2),
    "context": training(torch.bfloat16, context_parallel_size=2),
    "context, packed": training(context_parallel_size=2, is_packed=True),
    "expert": training(expert_model_parallel_size=2, moe_token_dispatcher_type="alltoall", **EXPERTS),
    "data, resumed": resumes_with_the_same_losses,
    "local layers": training(is_local=True, tensor_model_parallel_size=2),
    "shared attention": shared_attention_with_padding_windows_and_sinks,
    "biases and loss": tensor_parallel_biases_and_loss,
}

if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    for name in sys.argv[2:] or CHECKS:
        CHECKS[name]()
        print(f"passed: {name}", flush=True)
    dist.destroy_process_group()
