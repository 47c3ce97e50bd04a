import inspect
import re
import warnings

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import support
from checkpoint_support import edit_json, fp8_settings, read, save, save_model_twice, tiny_model
from npu_compat.core.routes import FallbackWarning

TOKENS = [[3, 14, 15, 92, 65, 35]]
pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.core.routes.FallbackWarning")


@pytest.fixture
def llama(tmp_path):
    return save_model_twice(tmp_path, tiny_model("llama"))


def assert_same_weights(model, folder):
    expected = type(model).from_pretrained(folder, dtype=torch.bfloat16).state_dict()
    actual = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("device_map", [None, "cuda", "auto"])
def test_fp8_loads_as_bf16_with_one_notice(tmp_path, kind, device_map):
    fp8, reference = save_model_twice(tmp_path, tiny_model(kind))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, info = AutoModelForCausalLM.from_pretrained(fp8, device_map=device_map, output_loading_info=True)
    assert not any(info.values())
    assert_same_weights(model, reference)
    (notice,) = [each for each in caught if each.category is FallbackWarning and "FP8" in str(each.message)]
    assert notice.filename == __file__
    kilobytes = float(re.search(r"take ([\d.]+) kB", str(notice.message))[1])
    assert kilobytes == pytest.approx(2 * model.num_parameters() / 1000, abs=0.1)

    model = model if device_map else model.cuda()
    support.on_card(*model.parameters())
    expected = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)(torch.tensor(TOKENS)).logits
    support.close(model(torch.tensor(TOKENS, device="cuda")).logits, expected, 0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_named_dtype_wins(llama, dtype):
    name = "model.layers.0.mlp.up_proj.weight"
    stored = read(llama[0])
    scales = torch.kron(stored[f"{name}_scale_inv"], torch.ones(32, 32))[:72, :48]
    weight = AutoModelForCausalLM.from_pretrained(llama[0], dtype=dtype).get_parameter(name)
    assert weight.dtype == dtype and torch.equal(weight, (stored[name].float() * scales).to(dtype))


def test_the_model_trains_and_saves_as_a_plain_one(llama, tmp_path):
    config = transformers.AutoConfig.from_pretrained(llama[0])
    model = AutoModelForCausalLM.from_pretrained(llama[0], config=config, device_map="cuda")
    assert config.quantization_config["quant_method"] == "fp8"
    tokens = torch.tensor(TOKENS, device="cuda")
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())
    model.save_pretrained(tmp_path / "saved")
    assert "quantization" not in (tmp_path / "saved" / "config.json").read_text()
    assert_same_weights(model, tmp_path / "saved")


def test_other_ways_to_ask(llama):
    fp8, reference = llama
    assert_same_weights(transformers.AutoModel.from_pretrained(fp8), reference)
    options = [{"quantization_config": transformers.FineGrainedFP8Config()}, {"ignore_mismatched_sizes": True}]
    if "disable_mmap" in inspect.signature(transformers.PreTrainedModel.from_pretrained).parameters:
        options.append({"disable_mmap": True})
    for each in options:
        assert_same_weights(AutoModelForCausalLM.from_pretrained(fp8, **each), reference)


def test_layers_offloaded_to_disk_are_dequantised_too(llama, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], 0)
    options = {"device_map": {**places, "model.layers.1": "disk"}, "offload_folder": tmp_path / "offload"}
    tokens = torch.tensor(TOKENS, device="cuda")
    actual = AutoModelForCausalLM.from_pretrained(llama[0], **options)(tokens).logits
    expected = AutoModelForCausalLM.from_pretrained(llama[1], dtype=torch.bfloat16).cuda()(tokens).logits
    support.close(actual, expected, 0)


def test_a_vision_language_model_with_its_scheme_in_text_config(tmp_path):
    fp8, reference = save_model_twice(tmp_path, tiny_model("llava"))
    edit_json(fp8 / "config.json", lambda c: c["text_config"].update(quantization_config=c.pop("quantization_config")))
    assert_same_weights(transformers.AutoModelForImageTextToText.from_pretrained(fp8), reference)


def test_another_quantisation_is_not_dropped(llama):
    with pytest.raises(ValueError, match="Mxfp4Config"):
        AutoModelForCausalLM.from_pretrained(llama[0], quantization_config=transformers.Mxfp4Config())


def test_a_missing_scale_is_an_error(llama, tmp_path):
    tensors = read(llama[0])
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    config = transformers.AutoConfig.from_pretrained(llama[0])
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale_inv, is missing"):
        AutoModelForCausalLM.from_pretrained(save(tmp_path / "damaged", tensors, {}), config=config)
    with pytest.raises(ValueError, match="safetensors files only"):
        transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=tensors)


def test_bf16_weights_under_a_stale_fp8_config_load_without_a_notice(llama):
    edit_json(llama[1] / "config.json", lambda config: config.update(quantization_config=fp8_settings([32, 32])))
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        assert_same_weights(AutoModelForCausalLM.from_pretrained(llama[1]), llama[0].parent / "reference")
