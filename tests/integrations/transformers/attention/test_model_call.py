"""Packed samples in models that keep `position_ids` from their attention."""

import sys

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.emulator import counters
from npu_compat.integrations.transformers.attention import model_call
from support import close
from tiny_transformers import TEXT, both_names, causal_twins, positions, same_outputs_and_gradients, text, twins

SMALL = {"vocab_size": 64, "n_embd": 32, "n_head": 2, "n_layer": 2, "initializer_range": 0.2, "eos_token_id": 2}
SMALL |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def bigcode(name):
    return twins(transformers.GPTBigCodeForCausalLM, transformers.GPTBigCodeConfig(**SMALL), name)


def apart(eager, lengths):
    return torch.cat([eager(part)[0] for part in text().split(lengths, 1)], 1)


def together(fused, lengths, **options):
    return fused(text().to("cuda"), position_ids=positions(lengths).to("cuda"), **options)[0]


def wrong():
    return [entry["what"] for entry in routes.snapshot()["fallbacks"] if entry["kind"] == "wrong"]


# transformers' own route to flash-attn cannot run GPT-2 in float32.
@pytest.mark.parametrize(
    ("family", "name"), [("GPTBigCode", "npu_fused"), ("GPTBigCode", "flash_attention_2"), ("GPT2", "npu_fused")]
)
def test_samples_stay_apart_with_the_default_cache(name, family):
    config = getattr(transformers, f"{family}Config")(**SMALL)
    eager, fused = twins(getattr(transformers, f"{family}Model"), config, name)
    same_outputs_and_gradients(eager, fused, apart(eager, [7, 9]), together(fused, [7, 9]))
    assert set(routes.ATTENTION) == {"npu_fusion_attention TND"} and not wrong()


@both_names
@pytest.mark.parametrize("reentrant", [False, True])
def test_each_batch_is_recomputed_with_its_own_samples(name, reentrant):
    eager, fused = bigcode(name)
    fused.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = apart(eager, [7, 9]) + apart(eager, [12, 4]) * 2
    same_outputs_and_gradients(eager, fused, expected, together(fused, [7, 9]) + together(fused, [12, 4]) * 2)


@both_names
def test_checkpointing_from_outside_finds_each_batchs_samples(name):
    eager, fused = bigcode(name)
    fused.transformer.h = torch.nn.ModuleList(map(checkpoint_wrapper, fused.transformer.h))
    batches = [16], [12, 4], [7, 9]
    expected = torch.cat([apart(eager, lengths) for lengths in batches])
    actual = torch.cat([together(fused, lengths, use_cache=False) for lengths in batches])
    same_outputs_and_gradients(eager, fused, expected, actual)


def test_a_recomputation_whose_model_call_is_gone_is_refused():
    fused, taken = bigcode("flash_attention_2")[1], []
    fused.transformer.h = torch.nn.ModuleList(map(checkpoint_wrapper, fused.transformer.h))
    fused.transformer.h[0].register_forward_hook(lambda layer, inputs, output: taken.append(output[0]))
    together(fused, [7, 9], use_cache=False)
    with pytest.raises(RuntimeError, match="gradient_checkpointing_enable"):
        taken[0].sum().backward()


@both_names
def test_a_compiled_model_keeps_them_apart(name):
    eager, fused = bigcode(name)
    compiled, frames = torch._dynamo.optimize("eager")(fused), torch._dynamo.utils.counters["frames"]
    with torch.no_grad():
        close(together(compiled, [7, 9]), apart(eager, [7, 9]), 2e-4)
        compilations = frames["total"]
        close(together(compiled, [12, 4]), apart(eager, [12, 4]), 2e-4)
    assert frames["total"] == compilations > 0


@both_names
@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_follows_the_samples_of_each_call(name):
    eager, fused = causal_twins("Mistral", name, num_hidden_layers=1, sliding_window=6)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    with pytest.warns(routes.FallbackWarning, match="through a dense mask"):
        for lengths in ([7, 9], [12, 4]):
            close(together(compiled, lengths), apart(eager, lengths), 2e-4)
    ends = torch.tensor([0, 3, 16], device="cuda", dtype=torch.int32)
    logits = together(compiled, [3, 13], cu_seq_lens_q=ends, cu_seq_lens_k=ends)
    close(logits, apart(eager, [3, 13]), 2e-4)
    for output in (logits, apart(eager, [3, 13])):
        output.square().mean().backward()
    close(fused.model.embed_tokens.weight.grad, eager.model.embed_tokens.weight.grad, 2e-4)


@both_names
def test_a_refilled_inference_tensor_is_read_once_in_each_pass(name):
    eager, fused = causal_twins("Llama", name, num_hidden_layers=6)
    with torch.inference_mode():
        ids, places = text().to("cuda"), positions([7, 9]).to("cuda")
        fused(ids, position_ids=places)
        places.copy_(positions([12, 4]))
        counters().reset()
        logits = fused(ids, position_ids=places).logits
        assert counters().calls["host_sync"] <= 2
        close(logits, apart(eager, [12, 4]), 2e-4)


@pytest.mark.parametrize("use_cache", [False, True])
def test_chunks_are_counted_within_each_sample(use_cache):
    layers = {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 32}
    eager, fused = twins(transformers.Llama4ForCausalLM, transformers.Llama4TextConfig(**TEXT, **layers), "npu_fused")
    close(together(fused, [7, 9], use_cache=use_cache), apart(eager, [7, 9]), 2e-4)


def test_a_mask_of_the_callers_own_is_not_cut_by_positions():
    eager, fused = bigcode("npu_fused")
    mask = torch.full((1, 1, 16, 16), -torch.inf).triu(1)
    expected = eager(text(), position_ids=positions([7, 9]), attention_mask=mask)[0]
    close(together(fused, [7, 9], attention_mask=mask.to("cuda")), expected, 2e-4)


def test_a_dense_mask_that_is_edited_between_layers():
    """Token pruning hides keys from the later layers in this way. An inference tensor counts no writes."""
    eager, fused = causal_twins("Llama", "npu_fused")

    def prune(layer, args, kwargs):
        kwargs["attention_mask"][..., 3:6] = -torch.inf

    outputs = []
    for model, device in ((eager, "cpu"), (fused, "cuda")):
        model.model.layers[1].register_forward_pre_hook(prune, with_kwargs=True)
        with torch.inference_mode():
            outputs.append(model(text().to(device), torch.full((1, 1, 16, 16), -torch.inf).triu(1).to(device))[0])
    close(outputs[1], outputs[0], 2e-4)


def test_a_mask_made_ahead_keeps_the_padding_of_that_moment():
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    eager, fused = causal_twins("Llama", "npu_fused")
    keep = torch.arange(16)[None] > 3
    buffer, places = keep.cuda(), torch.arange(16, device="cuda")
    mask = ALL_MASK_ATTENTION_FUNCTIONS["npu_fused"](
        batch_size=1, cache_position=places, kv_length=16, attention_mask=buffer
    )
    buffer.fill_(True)
    close(fused(text().cuda(), mask)[0][:, 4:], eager(text(), keep)[0][:, 4:], 2e-4)


def test_positions_may_be_positional():
    eager, fused = causal_twins("Llama", "npu_fused")
    close(fused.model(text().cuda(), None, positions([7, 9]).cuda())[0], apart(eager.model, [7, 9]), 2e-4)


class Recurrence(torch.nn.Module):
    """Stands in a Llama's MLP, and records the boundaries that it is given."""

    def __init__(self, seen):
        super().__init__()
        self.seen, self.conv = seen, torch.nn.Conv1d(1, 1, 2)

    def forward(self, states):
        self.seen.append(model_call.boundaries(self, *states.shape[:2]))
        return states.sin()


@pytest.fixture
def recurrent():
    def make(name):
        model, seen = causal_twins("Llama", name, num_hidden_layers=4)[1], []
        for layer in model.model.layers:
            layer.mlp = Recurrence(seen)
        return model, seen

    edits = Edits()
    model_call.serve_recurrent_layers(edits, sys.modules[transformers.LlamaModel.__module__])
    yield make
    edits.undo()


# Before torch 2.6, the mask that transformers 4 builds for sdpa does not keep samples apart.
@pytest.mark.parametrize("name", ["npu_fused", "flash_attention_2"] + ([] if predates("torch", (2, 6)) else ["sdpa"]))
def test_recurrent_layers_are_told_of_the_samples(recurrent, name):
    model, seen = recurrent(name)
    model.train().gradient_checkpointing_enable({"use_reentrant": True})
    together(model, [16], use_cache=False).sum().backward()  # The first-call checks of the fusions wait too.
    seen.clear()
    counters().reset()
    logits = model(text(2).cuda(), position_ids=positions([7, 9], [16]).cuda(), use_cache=False).logits
    logits.sum().backward()
    assert counters().calls["host_sync"] <= 4
    assert seen == [(0, 7, 16, 32)] * 8 and not wrong()
    together(model, [16], use_cache=False)
    assert seen[-1] is None
    model(text().cuda(), seq_idx=torch.tensor([[0] * 3 + [1] * 13]).cuda(), use_cache=False)
    assert seen[-1] == (0, 3, 16)


def test_recurrent_layers_follow_sdpa_where_it_ignores_positions(recurrent):
    model, seen = recurrent("sdpa")
    together(model, [7, 9], use_cache=True)
    assert seen == [None] * 4
