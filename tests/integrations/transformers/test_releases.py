"""What holds on every release of transformers from 4.40 on. CI also runs this file on a sample of the old ones."""

import importlib

import pytest
import torch
import transformers

import npu_compat
from npu_compat import catalog
from npu_compat.core import routes
from npu_compat.core.library_releases import predates
from npu_compat.emulator import counters
from support import close, python
from tiny_transformers import padding, positions, same_outputs_and_gradients, text

FLASH = "flash_attention_2"
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
LEFT = padding("....111111111111", "1111111111111111")
TOLERANCE = 2e-2  # The old flash-attn classes take half precision only.
IS_4_42 = transformers.__version__.startswith("4.42.")
HAS_BROKEN_GEMMA_2 = transformers.__version__.startswith(("4.42.", "4.43.", "4.44.0"))
with_gemma_2 = pytest.mark.skipif(
    predates("transformers", (4, 42)) or HAS_BROKEN_GEMMA_2,
    reason="Gemma 2 came in 4.42, and misread its cache until 4.44.1",
)
each_name = pytest.mark.parametrize("name", [FLASH, "sdpa"])


@pytest.fixture
def twins(tmp_path):
    """A model with eager attention on the CPU, and the same one loaded from a folder and moved to the card."""

    def make(name, family="Llama", **options):
        torch.manual_seed(0)
        config = getattr(transformers, f"{family}Config")(**SIZES | options)
        eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        eager.save_pretrained(tmp_path)
        loaded = type(eager).from_pretrained(tmp_path, attn_implementation=name, torch_dtype=torch.float16)
        return eager, loaded.cuda()

    return make


def apart(eager, lengths):
    return torch.cat([eager(part).logits for part in text().split(lengths, 1)], 1)


def test_no_patch_fails():
    for patch in catalog.PATCHES:
        if (patch.target or "").startswith("transformers."):
            try:
                importlib.import_module(patch.target)
            except ModuleNotFoundError as error:
                assert patch.target.startswith(error.name)
    assert {name: patch for name, patch in npu_compat.status()["patches"].items() if patch["state"] == "failed"} == {}


@each_name
@pytest.mark.parametrize("mask", [LEFT, LEFT.flip(1)], ids=["left", "right"])
def test_a_padded_batch_with_checkpointing(twins, name, mask):
    eager, fused = twins(name)
    fused.train().gradient_checkpointing_enable()
    expected, actual = eager(text(2), mask).logits, fused(text(2).cuda(), mask.cuda(), use_cache=False).logits
    same_outputs_and_gradients(eager, fused, expected[mask.bool()], actual[mask.bool().cuda()], TOLERANCE)
    assert counters().calls["npu_fusion_attention"] + counters().calls["npu_fusion_attention_v3"]
    assert not routes.snapshot()["fallbacks"]


@each_name
@pytest.mark.filterwarnings("ignore:npu_compat. packed samples may affect")
def test_packed_samples_stay_apart_wherever_they_do_on_cuda(twins, name):
    eager, fused = twins(name)
    inputs = {"input_ids": text(), "position_ids": positions([7, 9])}
    with_sdpa = (5, 0) if predates("torch", (2, 6)) else (4, 53)
    # The layer parts the samples from 4.43 on, which is one release earlier than transformers does on CUDA.
    is_ignored = predates("transformers", (4, 43) if name == FLASH else with_sdpa)
    expected = eager(**inputs).logits if is_ignored else apart(eager, [7, 9])
    actual = fused(**{key: value.cuda() for key, value in inputs.items()}, use_cache=False).logits
    same_outputs_and_gradients(eager, fused, expected, actual, TOLERANCE)


@each_name
def test_a_window(twins, name):
    eager, fused = twins(name, "Mistral", sliding_window=5)
    mask = LEFT
    if name == FLASH and IS_4_42:
        eager.config.sliding_window = 6  # This release gives flash-attn one more key than its eager attention sees.
    keep = mask.bool()
    close(fused(text(2).cuda(), mask.cuda()).logits.cpu()[keep], eager(text(2), mask).logits[keep], TOLERANCE)
    close(fused(text().cuda()).logits, eager(text()).logits, TOLERANCE)


@each_name
@pytest.mark.parametrize("mask", [LEFT, torch.ones_like(LEFT)], ids=["padded", "unpadded"])
def test_generation(twins, name, mask):
    eager, fused = twins(name)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    expected = eager.generate(text(2), attention_mask=mask, **options)
    actual = fused.generate(text(2).cuda(), attention_mask=mask.cuda(), **options)
    close(torch.stack(actual.logits), torch.stack(expected.logits), TOLERANCE)


def test_generation_never_replaces_the_users_boundaries(twins):
    _, fused = twins(FLASH)
    ids, given = text(2).cuda(), torch.tensor([0, 16, 32], dtype=torch.int32).cuda()
    inputs = fused.prepare_inputs_for_generation(
        ids, attention_mask=torch.ones_like(ids), cache_position=torch.arange(16).cuda(), cu_seq_lens_k=given
    )
    assert inputs.get("cu_seq_lens_k", given) is given  # The oldest releases pass no such keyword on.


@with_gemma_2
@pytest.mark.skipif(transformers.__version__.startswith("4.52."), reason="it gives flash-attn a dense mask")
def test_gemma_2_generates_with_its_own_cache_and_no_notice(twins):
    eager, fused = twins(FLASH, "Gemma2", head_dim=16, attn_logit_softcapping=None)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    expected, actual = eager.generate(text(2), **options), fused.generate(text(2).cuda(), **options)
    close(torch.stack(actual.logits), torch.stack(expected.logits), TOLERANCE)
    assert not routes.snapshot()["fallbacks"]


@with_gemma_2
def test_gemma_2_generates_past_its_window_rightly_or_not_at_all(twins):
    eager, fused = twins(FLASH, "Gemma2", head_dim=16, attn_logit_softcapping=None, sliding_window=5)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    try:
        [actual] = fused.generate(text(2).cuda(), **options).logits
    except ValueError as error:
        assert predates("transformers", (4, 53)) and "longer than the model's window" in str(error)
    else:
        close(actual, eager(text(2), use_cache=False).logits[:, -1], TOLERANCE)


@pytest.mark.skipif(predates("transformers", (4, 42)), reason="Gemma 2 came in 4.42")
@pytest.mark.filterwarnings("ignore:npu_compat. .* gemma2 loses its window")
def test_gemma_2_gets_a_notice_only_where_it_loses_its_window(twins):
    twins(FLASH, "Gemma2", head_dim=16)
    assert [each["what"] for each in routes.snapshot()["fallbacks"]] == ["gemma2 attention"] * HAS_BROKEN_GEMMA_2


@pytest.mark.skipif(
    predates("transformers", (4, 46)) or not predates("transformers", (4, 54)),
    reason="later releases keep the prefix, and earlier ones refuse flash attention",
)
def test_paligemma_is_said_to_lose_its_prefix():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PaliGemmaConfig(vision_config=vision, text_config=dict(SIZES), projection_dim=64)
    with pytest.warns(npu_compat.FallbackWarning, match="paligemma attends causally"):
        transformers.PaliGemmaForConditionalGeneration._from_config(
            config, attn_implementation=FLASH, torch_dtype=torch.float16
        )


@pytest.mark.filterwarnings("ignore:npu_compat. Trainer uses one")
def test_trainer(twins, tmp_path, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    eager, fused = twins(FLASH)
    is_unlabelled = (LEFT.flip(1) == 0) | (torch.arange(16) == 0)  # Some releases would count the first token.
    labels = text(2).masked_fill(is_unlabelled, -100)
    rows = [
        {"input_ids": ids, "attention_mask": mask, "labels": wanted}
        for ids, mask, wanted in zip(text(2), LEFT.flip(1), labels, strict=True)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=2,
        learning_rate=0.5,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        bf16=True,
        tf32=transformers.__version__.startswith("4.") or None,  # Version 5 sets a switch that cannot be set back.
        report_to=[],
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(fused.float(), arguments, train_dataset=rows)
    trainer.train()
    optimizer, losses = torch.optim.SGD(eager.parameters(), 0.5), []
    for _ in range(2):
        losses.append(eager(**transformers.default_data_collator(rows)).loss)
        losses[-1].backward()
        optimizer.step()
    logged = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
    assert logged == pytest.approx([loss.item() for loss in losses], rel=2e-2)
    assert routes.ATTENTION


def test_the_card_is_read_once_for_all_layers(twins):
    def reads(layers):
        model, inputs = twins(FLASH, num_hidden_layers=layers)[1], (text(2).cuda(), LEFT.cuda())
        model(*inputs)
        counters().reset()
        model(*inputs)
        return counters().calls["host_sync"]

    # Before 4.43 each layer unpads its batch by itself, and waits for that as it does on CUDA.
    assert (reads(3) == reads(1)) != predates("transformers", (4, 43))


def test_sdpa_copies_no_grouped_keys(twins):
    model = twins("sdpa")[1]
    model(text().cuda(), use_cache=False).logits.sum().backward()
    model.zero_grad()
    logits = model(text().cuda(), use_cache=False).logits
    counters().reset()
    logits.backward(logits.detach())
    # Before 4.48 each model repeats its keys in code of its own, and backward sums over the copies.
    assert (counters().calls["sum"] == 0) != predates("transformers", (4, 48))


@pytest.mark.slow
def test_a_model_that_was_imported_before_the_layer():
    python("""
        import torch
        from transformers import MistralConfig, MistralModel
        import npu_compat

        sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        config = MistralConfig(**sizes, num_key_value_heads=2, sliding_window=3, initializer_range=0.2)
        model = MistralModel._from_config(config, attn_implementation="flash_attention_2").half().cuda()
        ids, mask = torch.arange(12, device="cuda")[None], torch.arange(12, device="cuda")[None] > 1
        whole, tail = model(ids, mask, use_cache=False)[0], model(ids[:, 6:])[0]
        torch.testing.assert_close(whole[0, -1], tail[0, -1], atol=2e-2, rtol=0)
    """)
