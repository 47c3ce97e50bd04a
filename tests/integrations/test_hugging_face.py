"""transformers, peft and diffusers in one process, each against the same model on the CPU."""

import copy

import pytest
import torch

from support import close, on_card, python

TOKENS = torch.tensor([[1, 2, 3, 4]])


@pytest.fixture(scope="module")
def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)).eval()


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("llama")
    llama.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(16)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=["input_ids"]).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def _first_card_is_current_afterwards():
    yield
    torch.cuda.set_device(0)


SPLIT = {"model.embed_tokens": "cuda:0", "model.rotary_emb": 0, "model.layers.0": 0, "model.layers.1": "cuda:1"}


@pytest.mark.parametrize(
    ("device_map", "cards"),
    [
        ("cuda", {0}),
        ("cuda:1", {1}),
        (1, {1}),
        ({"": torch.device("cuda:1")}, {1}),
        ({**SPLIT, "model.norm": 1, "lm_head": 1}, {0, 1}),
        ({**SPLIT, "model.norm": "cpu", "lm_head": "cpu"}, {0, 1}),
        ("sequential", {0}),
    ],
)
def test_device_map(llama, saved, device_map, cards):
    model = type(llama).from_pretrained(saved, device_map=device_map)
    placed = [parameter for parameter in model.parameters() if not parameter.is_meta]
    on_card(*placed)
    assert {parameter.get_device() for parameter in placed} == cards
    close(model(TOKENS.to(model.device)).logits, llama(TOKENS).logits)


@pytest.mark.parametrize(("device", "card"), [(0, 0), ("cuda", 0), (torch.device("cuda:1"), 1), (None, 0)])
def test_pipeline(saved, device, card):
    from transformers import pipeline

    on_npu, on_cpu = (pipeline("text-generation", saved, device=where) for where in (device, "cpu"))
    on_card(*on_npu.model.parameters())
    assert on_npu.model.device.index == card
    options = {"max_new_tokens": 3, "do_sample": False}
    assert on_npu("w3 w5", **options) == on_cpu("w3 w5", **options)


def test_trainer_with_tf32_and_fp16_on_one_of_two_cards(saved, tmp_path):
    # In a process of its own, since Trainer and tf32 set global state.
    source = f"""
        import npu_compat, sys, torch
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        from support import on_card
        sys.setswitchinterval(1e-5)  # Trainer's memory monitor is a busy loop, which holds the GIL for this long.
        model = AutoModelForCausalLM.from_pretrained({saved!r})
        dtypes = set()
        model.lm_head.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
        arguments = TrainingArguments(
            "out", tf32=True, fp16=True, max_steps=8, logging_steps=1, learning_rate=0.02, report_to=[],
            skip_memory_metrics=False,
        )
        trainer = Trainer(model, arguments, train_dataset=[dict.fromkeys(["input_ids", "labels"], [1, 2, 3, 4])] * 8)
        trainer.train()
        on_card(*model.parameters())
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        assert dtypes == {{torch.float16}} and losses[-1] < losses[0] / 2, (dtypes, losses)
    """
    assert "Trainer uses one of the 2 cards" in python(source, cwd=tmp_path).stderr


@pytest.mark.frameworks
def test_peft_trains_saves_loads_and_merges(llama, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    reference = get_peft_model(copy.deepcopy(llama), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    model = copy.deepcopy(reference).cuda()
    for trained, tokens in ((reference, TOKENS), (model, TOKENS.cuda())):
        trained(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(trained.parameters(), lr=10).step()
    expected = reference(TOKENS).logits
    assert (expected - llama(TOKENS).logits).abs().max() > 1e-3
    model.save_pretrained(tmp_path)
    for options in ({}, {"torch_device": "cuda"}):
        loaded = PeftModel.from_pretrained(copy.deepcopy(llama).to("cuda"), tmp_path, **options)
        on_card(*loaded.parameters())
        close(loaded.merge_and_unload()(TOKENS.cuda()).logits, expected)


@pytest.mark.frameworks
@pytest.mark.parametrize("placement", ["to", "device_map", "model_offload", "sequential_offload"])
def test_diffusers_pipeline(tmp_path, placement):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    on_cpu = DDIMPipeline(UNet2DModel(4, layers_per_block=1, norm_num_groups=2, **blocks), DDIMScheduler())
    on_cpu.save_pretrained(tmp_path)
    pipeline = DDIMPipeline.from_pretrained(tmp_path, device_map="cuda" if placement == "device_map" else None)
    if placement == "to":
        pipeline.to("cuda")
    elif placement == "model_offload":
        pipeline.enable_model_cpu_offload(device="cuda")
    elif placement == "sequential_offload":
        pipeline.enable_sequential_cpu_offload()
    outputs = []
    pipeline.unet.conv_out.register_forward_hook(lambda module, inputs, output: outputs.append(output))

    def image(of, generator):
        return torch.from_numpy(of(generator=generator.manual_seed(1), num_inference_steps=2, output_type="np").images)

    close(image(pipeline, torch.Generator()), image(on_cpu, torch.Generator()), 1e-3)
    close(image(pipeline, torch.Generator("cuda")), image(pipeline, torch.Generator(device="cuda")), 0)
    on_card(*outputs)
