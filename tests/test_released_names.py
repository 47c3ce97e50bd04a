"""A name that a release has published keeps working, so users' settings and scripts never go stale."""

import pytest

from npu_compat import catalog
from npu_compat.selftest import plan

pytestmark = pytest.mark.torch_free

PATCHES_OF_0_1 = """
children nvidia-smi visible-devices hidden-cards variables tensorflow hccl-timeouts torchrun deepspeed-launcher
deepspeed-accelerator trainer-tf32 trainer-one-card tensorflow-found-early npu-grad-scaler diffusers-device-map
ray-resources ray-workers ray-train-device ray-train-sharing ray-train-v1-sharing transfer-to-npu factories moves
device-parameters custom-operators is-cuda device-names yaml omegaconf torch-cuda tensor-types autocast loss-scaling
torch-load safetensors wide-dtypes torch-compile dynamo torchscript profiler data-parallel nccl device-mesh fsdp
float64-reductions flash-attn attention-boundaries transformers-finds-flash transformers-flash-helpers
transformers-attention transformers-paligemma torchcodec decord torchvision-readers transformers-video
transformers-fp8 transformers-int8-experts explain-errors explain-child-errors run-report run-report-operators
"""
PATCHES_OF_0_2 = """
hccl-ports streams cuda-version cuda-runtime-errors autocast-rules tf32 transformer-layers portable-files gather gloo
users-line quiet-warnings environment-log pooling-indices packed-sequences missing-kernels out-dtype graphs
generate-in-graph torch-function xformers sdpa attention-operators sdpa-dtensor-inference sdpa-jagged jagged-tensors
flex-attention diffusers-xformers fused-norm fused-rotary fused-mlp chunked-loss transformers-sdpa
transformers-causal-mask liger grouped-mm expert-loops transformers-experts qwen3-vl-experts gpt-oss-experts
deepseek-v2-experts bitsandbytes-paged bitsandbytes-8bit-update torchvision-operators torchvision-jpeg
explain-notebook-errors run-compare
"""
CHECKS_OF_0_1 = """
layer.patches matmul.float32 matmul.float16 matmul.bfloat16 amp.autocast amp.gradscaler attention.full
attention.causal attention.rows_without_keys attention.window attention.packed attention.many_samples
attention.spans_prefix attention.spans_itself attention.many_spans attention.batch_spans attention.boolean_mask
attention.additive_mask attention.softcap attention.alibi attention.sinks attention.dropout attention.decode
attention.flash_attn attention.flash_attn_varlen attention.kv_cache operators.no_mask operators.causal_mode
operators.long_causal operators.band_mode operators.full_mask operators.packed_limits operators.odd_inputs
operators.statistics operators.trusted_statistics operators.alibi_slopes operators.sink operators.dropout_replay
inference.key_lengths inference.key_mask inference.pages layers.rms_norm layers.rotary layers.swiglu
training.save_and_reload video.frames collectives.all_reduce collectives.float64_sum collectives.broadcast
collectives.all_gather collectives.reduce_scatter collectives.all_to_all collectives.send_recv collectives.ddp
bench.matmul_speed bench.attention_speed bench.all_reduce_speed
"""


def test_every_released_patch_can_still_be_named():
    assert set((PATCHES_OF_0_1 + PATCHES_OF_0_2).split()) - {patch.name for patch in catalog.PATCHES} == set()


def test_every_released_check_can_still_be_chosen():
    assert set(plan.chosen(CHECKS_OF_0_1.split(), bench=False)) == set(CHECKS_OF_0_1.split())
