"""Hybrid models on the card against transformers' own code on the CPU, which runs each sample alone."""

import copy
import itertools
import pickle

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

from fusion_support import card_calls
from npu_compat.core import routes
from npu_compat.integrations.transformers.recurrent.functions import dynamic_causal_conv1d_fn
from npu_compat.kernels.recurrent import convolution
from support import close
from tiny_hybrids import OPTIONS, class_and_config, hybrid_twins
from tiny_transformers import IS_VERSION_4, padding, positions, same_generation, same_outputs_and_gradients, text

each_family = pytest.mark.parametrize("family", OPTIONS)
LENGTHS = [2, 9, 1, 6]
# Compat: torch < 2.6. There transformers 4 leaves the samples out of its mask, on CUDA too.
packs_under_sdpa = pytest.mark.skipif(torch.__version__ < "2.6", reason="sdpa's mask does not part samples")


def apart(model, lengths=LENGTHS):
    return torch.cat([model(part, use_cache=False).logits for part in text(1, sum(lengths)).split(lengths, 1)], 1)


def together(model, lengths=LENGTHS, use_cache=False):
    return model(text(1, sum(lengths)).cuda(), position_ids=positions(lengths).cuda(), use_cache=use_cache).logits


@each_family
def test_positions_alone_keep_samples_apart(family):
    eager, fused = hybrid_twins(family, "flash_attention_2")
    same_outputs_and_gradients(eager, fused, apart(eager), together(fused.train()))
    assert not [entry for entry in routes.snapshot()["fallbacks"] if entry["kind"] == "wrong"]


@packs_under_sdpa
@pytest.mark.parametrize("family", ["Qwen3Next", "Lfm2"])
def test_under_sdpa_the_recurrent_layers_do_as_attention_does(family):
    eager, ours = hybrid_twins(family, "sdpa")
    with torch.no_grad():
        close(together(ours), apart(eager), 2e-4)
        # With a cache, transformers' mask ignores the positions.
        mixed = eager(text(1, 18), position_ids=positions(LENGTHS), use_cache=True).logits
        close(together(ours, use_cache=True), mixed, 2e-4)


@pytest.mark.parametrize("lengths", [[1, 2], [7, 9]])
def test_packed_samples_with_a_cache(lengths):
    eager, fused = hybrid_twins("Qwen3Next", "npu_fused")
    with torch.no_grad():
        close(together(fused, lengths, use_cache=True), apart(eager, lengths), 2e-4)


@each_family
def test_generation_from_a_padded_batch(family):
    mask = padding("..111", "11111")
    same_generation(*hybrid_twins(family, "npu_fused"), 3, input_ids=text(2, 5) * mask, attention_mask=mask)


@packs_under_sdpa
@pytest.mark.parametrize("way", ["own", "own, reentrant", *CheckpointImpl])
def test_each_batch_is_recomputed_with_its_own_samples(way):
    eager, ours = hybrid_twins("Qwen3Next", "sdpa")
    if isinstance(way, str):
        ours.train().gradient_checkpointing_enable({"use_reentrant": "reentrant" in way})
    else:
        ours.model.layers[0] = checkpoint_wrapper(ours.model.layers[0], way)
    batches = ([7, 9], [16], [12, 4])
    expected = sum(apart(eager, lengths) * n for n, lengths in enumerate(batches, 1))
    actual = sum(together(ours, lengths) * n for n, lengths in enumerate(batches, 1))
    same_outputs_and_gradients(eager, ours, expected, actual, 1e-3)


@pytest.mark.filterwarnings("ignore:npu_compat")
@pytest.mark.parametrize("part", ["out_proj", "norm"] + ["conv1d"] * IS_VERSION_4)
def test_a_hook_on_a_part_of_the_layer_runs_once_in_training(part):
    """mamba-ssm's one call for the whole layer would skip these parts, and any adapter on them."""
    eager, fused = hybrid_twins("Bamba", "npu_fused")
    calls = []
    for model in eager, fused:
        getattr(model.train().model.layers[0].mamba, part).register_forward_hook(lambda *a: calls.append(1) or a[2] * 2)
    same_outputs_and_gradients(eager, fused, apart(eager, [16]), together(fused, [16]))
    assert len(calls) == 2


@pytest.mark.parametrize("name", [pytest.param("sdpa", marks=packs_under_sdpa), "flash_attention_2"])
def test_a_base_model_that_is_called_by_its_forward(name):
    eager, ours = hybrid_twins("Qwen3Next", name)
    ours.train().gradient_checkpointing_enable()
    hidden = ours.model.forward(text(1, 18).cuda(), position_ids=positions(LENGTHS).cuda(), use_cache=False)[0]
    same_outputs_and_gradients(eager, ours, apart(eager), ours.lm_head(hidden), 1e-3)


def test_seq_idx_counts_beside_a_mask_of_four_dimensions():
    eager, ours = hybrid_twins("Qwen3Next", "sdpa")
    places = positions(LENGTHS).cuda()
    samples = (places == 0).cumsum(1).int()
    mask = (samples.mT == samples).tril()[None, None]
    out = ours(text(1, 18).cuda(), attention_mask=mask, position_ids=places, seq_idx=samples, use_cache=False)
    close(out.logits, apart(eager), 2e-4)


def test_packed_samples_with_an_adapter_on_jambas_dt_proj():
    import peft

    adapter = peft.LoraConfig(r=2, target_modules=["x_proj", "dt_proj"], init_lora_weights=False)
    eager, fused = (peft.get_peft_model(model, adapter) for model in hybrid_twins("Jamba", "npu_fused"))
    fused.load_state_dict(eager.state_dict())
    same_outputs_and_gradients(eager, fused, apart(eager), together(fused))


@packs_under_sdpa
def test_a_model_that_is_split_over_two_cards():
    import accelerate

    eager, fused = hybrid_twins("Qwen3Next", "sdpa")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.1", "model.norm", "lm_head"], 0)
    accelerate.dispatch_model(fused, places | {"model.layers.0": 1})
    for lengths in [18], LENGTHS:
        close(together(fused, lengths), apart(eager, lengths), 2e-4)
    assert not routes.snapshot()["fallbacks"]


@each_family
def test_a_model_on_the_cpu_runs_its_own_code(family, monkeypatch):
    eager, fused = hybrid_twins(family, "sdpa")
    expected = apart(eager, [8])
    together(fused, [8])
    copies = copy.deepcopy(fused), pickle.loads(pickle.dumps(fused.model.layers[0]))
    monkeypatch.setattr(convolution, "convolve", None)
    close(apart(copies[0].cpu(), [8]), expected)


def test_a_frameworks_own_rule_is_left_in_place_and_gets_no_promise_of_ours(monkeypatch):
    _, fused = hybrid_twins("Qwen3Next", "npu_fused")
    calls = []

    def rule(q, k, v, **options):
        calls.append(1)
        return v, None

    if hasattr(fused.model.layers[0].linear_attn, "chunk_gated_delta_rule"):
        fused.model.layers[0].linear_attn.chunk_gated_delta_rule = rule
    else:
        monkeypatch.setattr(transformers.models.qwen3_next.modeling_qwen3_next, "torch_chunk_gated_delta_rule", rule)
    with pytest.raises(ValueError, match="packed samples cannot be kept apart"):
        together(fused)
    assert calls


def test_a_convolution_with_a_filter_for_each_token():
    x, static, dynamic = torch.randn(1, 6, 9), torch.randn(4, 6), torch.randn(1, 9, 2, 4)
    samples = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 2]])
    expected = torch.zeros(9, 6)
    for token, lag in itertools.product(range(9), range(4)):
        if lag <= token and samples[0, token - lag] == samples[0, token]:
            expected[token] += x[0, :, token - lag] * (static[lag] + dynamic[0, token, :, lag].repeat_interleave(3))
    close(dynamic_causal_conv1d_fn(x.cuda(), static.cuda(), dynamic.cuda(), seq_idx=samples.cuda())[0], expected)


def work_of(family, layers, length, is_packed=False):
    kinds = ["linear_attention"] * layers + ["full_attention"]
    options = {"layer_types": kinds, "num_hidden_layers": len(kinds), "mlp_only_layers": list(range(len(kinds)))}
    model_class, config = class_and_config(family, **options)
    model = model_class._from_config(config, attn_implementation="npu_fused").model.bfloat16().cuda()
    tokens, places = text(1, length).cuda(), (torch.arange(length) % (100 if is_packed else length))[None].cuda()
    for _ in range(2):
        model.zero_grad()
        if length > 1:
            with card_calls() as calls:
                out = model(tokens, position_ids=places, use_cache=False)[0]
                out.backward(out.detach())
        else:
            with torch.no_grad():
                cache = model(text(1, 8).cuda(), use_cache=True)[1]
                with card_calls() as calls:
                    model(tokens, None, None, cache, use_cache=True)
    waits = calls.pop("host_sync", 0)
    return torch.tensor([calls.total() + calls["matmul_backward"], waits])


def test_launches_and_waits_of_a_packed_layer():
    short, long = (work_of("Qwen3Next", 2, n, True) - work_of("Qwen3Next", 1, n, True) for n in (128, 256))
    for_each_chunk = (long[0] - short[0]) / 2
    assert for_each_chunk <= 3 and long[0] + 12 * for_each_chunk <= 320 and long[1] == 0, (short, long)


def test_launches_and_waits_of_a_decoding_step():
    # Qwen3-Next spends a few more launches on reordering its projection.
    family, most = ("Qwen3Next", 56) if IS_VERSION_4 else ("Qwen3_5Text", 50)
    launches, waits = work_of(family, 2, 1) - work_of(family, 1, 1)
    assert launches <= most and waits == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:npu_compat")
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_model_keeps_samples_apart():
    eager, fused = hybrid_twins("Qwen3Next", "npu_fused")
    same_outputs_and_gradients(eager, fused, apart(eager), together(torch._dynamo.optimize("aot_eager")(fused)))
