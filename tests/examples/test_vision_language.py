"""The packed vision-language recipe, on two emulated cards."""

import importlib.util
import json
import re
import sys

import pytest
import torch

import loopback
import support
from npu_compat.checkpoint.verify import verify

pytestmark = [pytest.mark.frameworks, pytest.mark.ranks]
RECIPE = support.REPOSITORY / "examples" / "vision_language"


def run_recipe(out, *options, status=0):
    script = [RECIPE / "run.sh", "--out", out, "--samples", 600, "--eval-samples", 12, *options]
    command = loopback.only(sys.executable, "-m", "npu_compat", "run", "--emulate=2", "bash", *script)
    return support.run(*command, status=status, timeout=500)


def losses(out):
    history = json.loads((out / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def weights(out):
    return {file.name: file.read_bytes() for file in (out / "model").glob("*.safetensors")}


def test_the_whole_recipe_then_a_killed_rank_and_a_resume(tmp_path):
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    done = run_recipe(unbroken)
    assert len(losses(unbroken)) == 20 and losses(unbroken)[-1] < losses(unbroken)[0] / 4
    assert "npu_fusion_attention_grad TND" in done.stderr and "Hccl" in done.stderr
    assert len(list(unbroken.glob("checkpoint-20/global_step20/bf16_zero_pp_rank_*_optim_states.pt"))) == 2
    saved = verify(unbroken / "model")
    assert saved["whole"] and saved["shards"] > 1 and list(saved["dtypes"]) == ["bfloat16"]
    assert f"reloaded {saved['parameters']:,} parameters" in done.stdout
    for card in (0, 1):
        assert re.search(f"card {card}: Ascend.*, 1 visible", (unbroken / f"inference/card{card}.log").read_text())
    total = (unbroken / "inference/results.md").read_text().splitlines()[-1]
    images, right_single, right_batched, alike = map(int, re.findall(r"\d+", total))
    assert images == alike == 12 and right_single == right_batched >= 10

    killed = run_recipe(resumed, "--kill-at", 13, status=None)
    assert killed.returncode != 0 and "SIGKILL" in killed.stderr and not (resumed / "model").exists()
    (resumed / "checkpoint-12").mkdir()  # As a rank that dies while saving leaves it.
    assert "checkpoint-10" in run_recipe(resumed, "--stages", "train").stdout
    assert losses(resumed) == losses(unbroken)
    assert weights(resumed) == weights(unbroken)


@pytest.fixture
def recipe(monkeypatch):
    def load(name):
        spec = importlib.util.spec_from_file_location(f"vision_language_{name}", RECIPE / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module

    return load


def test_its_attention_is_causal_in_a_sample_and_two_way_in_an_image(recipe):
    model = recipe("model")
    sample = torch.tensor([0] * 7 + [1] * 6)
    image = torch.tensor([-1, 0, 0, 0, -1, -1, -1, -1, -1, 1, 1, 1, -1])
    causal = (sample[:, None] == sample) & torch.ones(13, 13, dtype=torch.bool).tril()
    allowed = torch.where(image[:, None] >= 0, image[:, None] == image, causal)
    q, k, v = (torch.randn(13, heads, 32).bfloat16() for heads in (4, 2, 2))
    wide = (each.float().transpose(0, 1) for each in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, attn_mask=allowed, enable_gqa=True)
    samples, spans = (torch.tensor(ends, dtype=torch.int32, device="cuda") for ends in ([0, 7, 13], [0, 3, 6]))
    layout = model.Layout(None, samples, samples, 7, (image >= 0).nonzero()[:, 0].cuda(), spans)
    support.close(model.attend(q.cuda(), k.cuda(), v.cuda(), layout), expected.transpose(0, 1), 0.02)


def test_its_cache_decodes_as_a_whole_pass_does(recipe):
    packing, models = recipe("packing"), recipe("model")
    torch.manual_seed(0)
    config = models.PackedVLConfig(words=range(30), hidden_size=64, initializer_range=0.3)
    model = models.PackedVLModel(config).half().cuda().eval()

    def on_card(prompts):
        return {name: tensor.cuda() for name, tensor in packing.pack(prompts).items() if name != "labels"}

    prompts = [
        {"tokens": [2, *[packing.IMAGE] * count, 9, 3], "labels": [], "patches": torch.randn(count, 194)}
        for count in (4, 9, 6)
    ]
    for prompt, answer in zip(prompts, model.answer(on_card(prompts), end_token=-1), strict=True):
        inputs = on_card([{**prompt, "tokens": prompt["tokens"] + answer[:-1]}])
        inputs["vision_rows"] = inputs["vision_rows"][: len(prompt["patches"])]
        assert model(**inputs)["logits"][-4:].argmax(-1).tolist() == answer
