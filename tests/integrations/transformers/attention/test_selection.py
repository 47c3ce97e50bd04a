"""Which attention a model gets for the name that it was given, and what is said of it."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from npu_compat.core import routes
from support import close
from tiny_transformers import TEXT, build, causal_twins, padding, same_as_eager, text, twins

OTHER_NAMES = [
    "flash_attention_3",
    "flash_attention_4",
    "kernels-community/flash-attn",
    "kernels-community/flash-attn2",
    "kernels-community/flash-attn3@main",
    "kernels-community/vllm-flash-attn3",
]


@pytest.mark.parametrize("name", OTHER_NAMES)
def test_other_builds_of_flash_attn_run_on_the_engine(name):
    eager, fused = causal_twins("Llama", name, num_hidden_layers=1)
    same_as_eager(eager, fused, input_ids=text(2), attention_mask=padding("1" * 16, "..." + "1" * 13))
    fused.set_attn_implementation("eager")
    fused.set_attn_implementation(name)
    assert fused.config._attn_implementation == "flash_attention_2"


def test_another_name_reaches_every_part_of_a_model():
    part = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(text_config=part, vision_config={**part, "image_size": 8, "patch_size": 4})
    config = build(transformers.CLIPModel, config, "kernels-community/flash-attn2").config
    names = {each._attn_implementation for each in (config, config.text_config, config.vision_config)}
    assert names <= {"flash_attention_2", "npu_fused"}


def test_gpt_neo_keeps_its_window_or_says_that_it_does_not():
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_heads": 2, "num_layers": 2, "initializer_range": 0.2}
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["global", "local"], 1]], window_size=4)
    eager, fused = twins(transformers.GPTNeoForCausalLM, config, "npu_fused")
    close(fused(text().to("cuda")).logits, eager(text()).logits, 2e-4)
    with pytest.warns(routes.FallbackWarning, match="loses the window of its local layers"):
        build(transformers.GPTNeoForCausalLM, config, "flash_attention_2")


def test_a_window_that_the_layers_are_not_told_of():
    eager, fused = causal_twins("Phimoe", "flash_attention_2", sliding_window=4, num_local_experts=2, head_dim=8)
    close(fused(text().to("cuda")).logits, eager(text()).logits, 2e-4)


def test_a_model_with_a_class_for_each_name_runs_its_default():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.GitConfig(vision_config=vision | {"image_size": 16, "patch_size": 8}, **TEXT)
    with pytest.warns(routes.FallbackWarning, match="attention code of its own"):
        eager, fused = twins(transformers.GitForCausalLM, config, "npu_fused")
    close(fused(text().to("cuda")).logits, eager(text()).logits, 2e-4)


def attend(layer, **keywords):
    q = torch.randn(1, 2, 8, 16, device="cuda")
    return transformers.AttentionInterface()["npu_fused"](layer, q, q, q, None, **keywords)


def test_an_unknown_tensor_is_announced():
    attend(torch.nn.Module(), num_items_in_batch=torch.tensor(8), labels=torch.ones(1, 8), use_cache=True)
    assert not routes.snapshot()["fallbacks"]
    with pytest.warns(routes.FallbackWarning, match="score_bias"):
        attend(torch.nn.Module(), score_bias=torch.zeros(1, 2, 8, 8, device="cuda"))


def test_a_tensor_that_the_models_eager_attention_ignores_too():
    """Trainers pass their whole batch to the model, which passes it on."""
    fused = causal_twins("Llama", "npu_fused", num_hidden_layers=1)[1]
    fused(text().cuda(), loss_mask=torch.ones(1, 16).cuda())
    assert not routes.snapshot()["fallbacks"]


def test_a_keyword_that_the_models_eager_attention_reads_is_refused(monkeypatch):
    def eager_attention_forward(module, query, key, value, attention_mask, **kwargs):
        return query / kwargs.get("temperature", 1)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager_attention_forward)
    layer = type("Attention", (), {"__module__": modeling_llama.__name__})()
    with pytest.raises(NotImplementedError, match="temperature"):
        attend(layer, temperature=2.0)
