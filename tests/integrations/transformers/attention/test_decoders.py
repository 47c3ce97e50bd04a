"""Causal language models against eager attention."""

import itertools

import pytest
import torch
import transformers

from npu_compat.core import routes
from support import close
from tiny_transformers import (
    MIXED_LAYERS,
    TEXT,
    both_names,
    causal_twins,
    padding,
    positions,
    same_as_eager,
    same_generation,
    same_outputs_and_gradients,
    text,
    to_card,
    twins,
)

pytestmark = both_names

PADDINGS = {
    "none": padding("111111111111", "111111111111"),
    "left": padding("111111111111", ".....1111111"),
    "right": padding("111111111111", "1111111....."),
    "both, and a hole": padding("..111..1111.", "1111111....."),
    "an empty row": padding("............", "...111111111"),
}
GPT_OSS = {**MIXED_LAYERS, "num_local_experts": 2, "num_experts_per_tok": 1}


def sample_by_sample(eager, ids, rows):
    parts = [part for row, lengths in zip(ids, rows, strict=True) for part in row.split(lengths)]
    return torch.cat([eager(part[None]).logits[0] for part in parts]).unflatten(0, ids.shape)


def test_padding(name):
    eager, fused = causal_twins("Llama", name)
    same_as_eager(eager, fused, input_ids=text(2, 12))
    for mask in PADDINGS.values():
        same_as_eager(eager, fused, input_ids=text(2, 12), attention_mask=mask)


def test_sliding_window(name):
    eager, fused = causal_twins("Mistral", name, sliding_window=4)
    same_as_eager(eager, fused, input_ids=text(2, 12))
    for kind in ("left", "right"):
        same_as_eager(eager, fused, input_ids=text(2, 12), attention_mask=PADDINGS[kind])
    # The window counts the tokens in a hole, which no band over the others can say.
    same_as_eager(eager, fused, dense=True, input_ids=text(2, 12), attention_mask=PADDINGS["both, and a hole"])


@pytest.mark.parametrize("rows", [[(7, 1, 8)], [(7, 1, 8), (16,), (3, 13)]], ids=["one row", "three rows"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_samples_stay_apart(name, rows, use_cache):
    eager, fused = causal_twins("Qwen2", name, use_sliding_window=True, **MIXED_LAYERS)
    ids = text(len(rows))
    actual = fused(**to_card({"input_ids": ids, "position_ids": positions(*rows)}), use_cache=use_cache).logits
    same_outputs_and_gradients(eager, fused, sample_by_sample(eager, ids, rows), actual)
    assert set(routes.ATTENTION) == {"npu_fusion_attention TND"}


def test_boundaries_from_the_flattening_collator(name):
    eager, fused = causal_twins("Llama", name)
    lengths, ids = (7, 2, 7), text()
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": part.tolist()} for part in ids[0].split(lengths)])
    expected = sample_by_sample(eager, ids, [lengths])
    same_outputs_and_gradients(eager, fused, expected, fused(**to_card(batch)).logits)
    del batch["position_ids"]  # Rotary attention depends on distances alone, so the boundaries suffice.
    close(fused(**to_card(batch)).logits, expected, 2e-4)


@pytest.mark.parametrize(
    ("boundaries", "message"),
    [([0, 9, 7, 16], "not decrease"), ([0, 9, 17], "only 16 tokens"), ([9, 16], "start with 0")],
)
def test_bad_boundaries_are_refused_before_any_launch(name, boundaries, message):
    _, fused = causal_twins("Llama", name)
    boundaries = torch.tensor(boundaries, dtype=torch.int32, device="cuda")
    with pytest.raises(ValueError, match=f"cu_seq_lens_q.*{message}"):
        fused(text().to("cuda"), cu_seq_lens_q=boundaries, cu_seq_lens_k=boundaries, max_length_q=9, max_length_k=9)
    assert not routes.ATTENTION


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_positions_changed_in_place_are_read_again(name, mode):
    eager, fused = causal_twins("Llama", name)
    with mode():
        buffer = torch.zeros(1, 16, dtype=torch.long, device="cuda")
        for lengths in ((7, 9), (3, 3, 10)):
            buffer.data.copy_(positions(lengths))  # As a collective does, this leaves the version counter alone.
            close(
                fused(text().to("cuda"), position_ids=buffer).logits, sample_by_sample(eager, text(), [lengths]), 2e-4
            )


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_two_batches_in_flight(name, reentrant):
    eager, fused = causal_twins("Qwen2", name, use_sliding_window=True, **MIXED_LAYERS)
    fused.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    keep = PADDINGS["left"][..., None]
    padded = {"input_ids": text(2, 12), "attention_mask": PADDINGS["left"], "use_cache": False}
    packed = {"input_ids": text(2, 12), "position_ids": positions((5, 7), (12,)), "use_cache": False}
    expected = eager(**padded).logits * keep + eager(**packed).logits
    actual = fused(**to_card(padded)).logits * keep.to("cuda") + fused(**to_card(packed)).logits
    same_outputs_and_gradients(eager, fused, expected, actual)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize(
    ("family", "options"),
    [("Llama", {}), ("Mistral", {"sliding_window": 7}), ("Gemma3Text", MIXED_LAYERS)],
    ids=["full", "sliding", "mixed"],
)
def test_generation(name, family, options, cache):
    eager, fused = causal_twins(family, name, **options)
    for mask in (padding("111111", "111111"), padding("111111", "..1111")):
        same_generation(eager, fused, cache=cache, input_ids=text(2, 6), attention_mask=mask)


def test_generation_in_half_precision_decodes_on_the_inference_operator(name):
    eager, fused = causal_twins("Llama", name)
    mask = padding("111111", "..1111")
    same_generation(eager, fused.half(), 3, tolerance=5e-2, input_ids=text(2, 6), attention_mask=mask)
    assert sum(n for route, n in routes.ATTENTION.items() if "infer" in route) == 2 * TEXT["num_hidden_layers"]


def test_several_tokens_after_a_cache_that_has_padding(name):
    eager, fused = causal_twins("Llama", name)
    ids, mask = text(2, 12), padding("..11111..111", "1111...11111")

    @torch.no_grad()
    def second_turn(model, device):
        first = model(ids[:, :7].to(device), attention_mask=mask[:, :7].to(device), use_cache=True)
        ((keyword, cache),) = ((key, value) for key, value in first.items() if isinstance(value, transformers.Cache))
        return model(ids[:, 7:].to(device), attention_mask=mask.to(device), **{keyword: cache}).logits.cpu()

    keep = mask[:, 7:].bool()
    close(second_turn(fused, "cuda")[keep], second_turn(eager, "cpu")[keep], 2e-4)


def test_softcap(name):
    options = {**MIXED_LAYERS, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16}
    eager, fused = causal_twins("Gemma2", name, **options)
    same_as_eager(eager, fused, input_ids=text(2, 12), attention_mask=PADDINGS["left"])
    same_generation(eager, fused, 3, input_ids=text(2, 12), attention_mask=PADDINGS["left"])


def test_sinks(name):
    def large_sinks(model):
        for layer in model.model.layers:
            layer.self_attn.sinks.copy_(torch.tensor([-1.0, 0.5, 2.0, 3.0]))

    eager, fused = twins(
        transformers.GptOssForCausalLM, transformers.GptOssConfig(**TEXT, **GPT_OSS), name, large_sinks
    )
    same_as_eager(eager, fused, input_ids=text(2, 12), attention_mask=PADDINGS["left"])
    assert fused.model.layers[0].self_attn.sinks.grad.any()
    same_generation(eager, fused, 3, input_ids=text(2, 12), attention_mask=PADDINGS["left"])


def test_values_narrower_than_keys(name):
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 8}
    eager, fused = causal_twins("DeepseekV3", name, **sizes, num_key_value_heads=4, head_dim=8)
    same_as_eager(eager, fused, input_ids=text(2, 12), attention_mask=PADDINGS["right"])


def test_four_dimensional_masks(name):
    eager, fused = causal_twins("Llama", name)
    generator = torch.Generator().manual_seed(3)
    visible = (torch.rand(2, 1, 12, 12, generator=generator) < 0.5) | torch.eye(12, dtype=torch.bool)
    hiding = torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)
    everything = torch.ones(2, 12)

    same_as_eager(eager, fused, everything, input_ids=text(2, 12), attention_mask=hiding)
    expected = eager(text(2, 12), attention_mask=hiding).logits
    close(fused(text(2, 12).to("cuda"), attention_mask=visible.to("cuda")).logits, expected, 2e-4)
    assert "chunked" not in routes.ATTENTION

    biased = hiding + torch.randn(2, 4, 12, 12, generator=generator)
    same_as_eager(eager, fused, everything, input_ids=text(2, 12), attention_mask=biased)
    with pytest.raises(ValueError, match="attention_mask must be bool"):
        fused(text(2, 12).to("cuda"), attention_mask=visible.long().to("cuda"))


def test_float32_weights_under_autocast(name):
    eager, fused = causal_twins("Llama", name)
    with torch.autocast("cuda", dtype=torch.float16):
        actual = fused(text().to("cuda")).logits
    assert actual.dtype == torch.float16
    close(actual, eager(text()).logits, 5e-2)


def test_attention_dropout_applies_in_training_only(name):
    eager, fused = causal_twins("Llama", name, attention_dropout=0.5)
    expected = eager(text()).logits
    close(fused(text().to("cuda")).logits, expected, 2e-4)
    assert (fused.train()(text().to("cuda")).logits.cpu() - expected).abs().max() > 0.1


def test_training_follows_eager_step_by_step(name):
    """Packed and padded batches in turn, through full and sliding layers."""
    eager, fused = causal_twins("Qwen2", name, use_sliding_window=True, **MIXED_LAYERS)
    ids, keep, packed = text(2, 12), PADDINGS["right"].bool(), positions((5, 7), (2, 4, 6))
    batches = [
        {"input_ids": ids, "position_ids": packed, "labels": ids.masked_fill(packed == 0, -100)},
        {"input_ids": ids, "attention_mask": keep, "labels": ids.masked_fill(~keep, -100)},
    ]

    def losses(model, move):
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=3e-3, eps=1e-5)
        for batch in itertools.islice(itertools.cycle(batches), 20):
            loss = model(**move(batch), use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    expected, actual = list(losses(eager, dict)), list(losses(fused, to_card))
    assert expected[-1] < expected[1] / 2
    assert actual == pytest.approx(expected, abs=1e-4)
    for got, wanted in zip(fused.parameters(), eager.parameters(), strict=True):
        close(got, wanted, 1e-3)
