"""What `convert` writes, loaded by transformers and compared with its source."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import support
from checkpoint_support import (
    command,
    edit_json,
    fp8_settings,
    quantise_projections,
    read,
    report,
    save,
    save_model_twice,
    tiny_model,
)


def load(folder, model_class=transformers.AutoModelForCausalLM, **options):
    model, info = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model.requires_grad_(False)


def distance(actual, expected):
    return float((actual.cpu().float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("to", ["bf16", "w8a8"])
def test_tiny_models(tmp_path, capsys, kind, to):
    if to == "w8a8":
        pytest.importorskip("compressed_tensors")
    fp8, reference = save_model_twice(tmp_path, tiny_model(kind))
    command(capsys, "convert", fp8, tmp_path / "out", "--to", to)
    assert report(capsys, "verify", tmp_path / "out", "--load")["whole"]
    tokens = torch.arange(20)[None]
    expected = load(reference, dtype=torch.float32)(tokens).logits
    model = load(tmp_path / "out", dtype="auto", device_map="cuda")
    support.on_card(*model.parameters())
    assert distance(model(tokens.cuda()).logits, expected) < 0.05


def test_layers_left_wide_load_under_the_names_that_transformers_gives_them(tmp_path, capsys):
    pytest.importorskip("compressed_tensors")
    fp8, reference = save_model_twice(tmp_path, tiny_model("llava"))
    excluded = ["vision_tower", "language_model.model.layers.1.mlp"]
    edit_json(fp8 / "config.json", lambda config: config["quantization_config"].update(ignored_layers=excluded))
    tokens, model_class = torch.arange(20)[None], transformers.AutoModelForImageTextToText
    expected = load(reference, model_class, dtype=torch.float32)(tokens).logits
    for source in (fp8, reference):
        command(capsys, "convert", source, source.with_suffix(".int8"), "--to", "w8a8")
        model = load(source.with_suffix(".int8"), model_class, dtype=torch.float32)
        assert distance(model(tokens).logits, expected) < 0.05


TEXT = (
    "The capital of France is Paris, and the capital of Italy is Rome. Water boils at one hundred degrees Celsius and "
    "freezes at zero. A week has seven days: Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday."
)


@pytest.mark.pretrained
def test_a_real_model(tmp_path, capsys):
    """Its width, 576, is no multiple of the block."""
    from huggingface_hub import hf_hub_download

    pytest.importorskip("compressed_tensors")
    # The files are fetched by name, since a mirror of the hub may not list them.
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        original = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent
    stored, dense = quantise_projections(read(original), (128, 128))
    config = json.loads((original / "config.json").read_text()) | {"quantization_config": fp8_settings([128, 128])}
    fp8 = save(tmp_path / "fp8", stored, config, shards=3)
    for file in original.glob("*token*"):
        shutil.copy(file, fp8)
    conversions = {"fp8 to bf16": (fp8, "bf16"), "fp8 to w8a8": (fp8, "w8a8"), "bf16 to w8a8": (original, "w8a8")}
    reports = {name: report(capsys, "convert", s, tmp_path / name, "--to", to) for name, (s, to) in conversions.items()}

    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "fp8 to w8a8")(TEXT, return_tensors="pt").input_ids
    source = load(original, dtype=torch.float32)
    expected = {original: source(tokens).logits}
    assert source.load_state_dict(dense, strict=False).missing_keys == ["lm_head.weight"]
    expected[fp8] = source(tokens).logits
    for name, (folder, to) in conversions.items():
        logits = load(tmp_path / name, dtype=torch.float32)(tokens).logits
        divergence = torch.kl_div(logits.log_softmax(-1), expected[folder].log_softmax(-1), log_target=True).sum(-1)
        agreement = (logits.argmax(-1) == expected[folder].argmax(-1)).float().mean()
        error = reports[name]["worst_relative_error"]
        with capsys.disabled():
            print(f"\n{name}: error {error:.2g}, KL {divergence.mean():.2g}, top-1 {agreement:.2f} of {tokens.numel()}")
        most_error, most_divergence, least_agreement = {"bf16": (0.002, 0.001, 0.95), "w8a8": (0.02, 0.15, 0.8)}[to]
        assert 0 < error < most_error and divergence.mean() < most_divergence and agreement >= least_agreement

    with pytest.warns(UserWarning, match=r"269\.0 MB of memory"):
        loaded = load(fp8, device_map="cuda")
    assert all(torch.equal(loaded.get_parameter(name).cpu(), tensor.bfloat16()) for name, tensor in dense.items())
    shutil.rmtree(tmp_path)
