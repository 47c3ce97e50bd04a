"""Tiny transformers models twice over: with eager attention on the CPU, as the reference, and fused on the card."""

import copy

import pytest
import torch
import transformers.modeling_utils  # The patches wait for it.

from npu_compat.core import routes
from support import close, on_card

IS_VERSION_4 = transformers.__version__.startswith("4.")
both_names = pytest.mark.parametrize("name", ["npu_fused", "flash_attention_2"])

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}


def build(model_class, config, name):
    torch.manual_seed(0)
    return model_class._from_config(copy.deepcopy(config), attn_implementation=name).eval()


def twins(model_class, config, name, prepare=lambda model: None):
    eager, fused = build(model_class, config, "eager"), build(model_class, config, name)
    with torch.no_grad():
        prepare(eager)
    fused.load_state_dict(eager.state_dict())
    return eager, fused.to("cuda")


def causal_twins(family, name, **options):
    config = getattr(transformers, f"{family}Config")(**{**TEXT, **options})
    return twins(getattr(transformers, f"{family.removesuffix('Text')}ForCausalLM"), config, name)


def text(rows=1, length=16):
    return torch.randint(8, 60, (rows, length), generator=torch.Generator().manual_seed(1))


def padding(*rows):
    """From rows such as "..111"."""
    return torch.tensor([[int(mark == "1") for mark in row] for row in rows])


def positions(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in lengths]) for lengths in rows])


def to_card(inputs):
    return {name: value.to("cuda") if torch.is_tensor(value) else value for name, value in inputs.items()}


def took_a_dense_mask():
    return any(entry["what"] == "dense attention mask" for entry in routes.snapshot()["fallbacks"])


def same_outputs_and_gradients(eager, fused, expected, actual, tolerance=2e-4):
    on_card(actual)
    close(actual, expected, tolerance)
    weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(2)) / expected.numel() ** 0.5
    for model, output in ((eager, expected), (fused, actual)):
        model.zero_grad()
        (output * weights.to(output.device)).sum().backward()
    gradients = [(a.grad, b.grad) for a, b in zip(fused.parameters(), eager.parameters(), strict=True)]
    assert any(wanted is not None and wanted.any() for _, wanted in gradients)
    for got, wanted in gradients:
        assert (got is None) == (wanted is None)
        if wanted is not None:
            close(got, wanted, tolerance)


def same_as_eager(eager, fused, keep=None, dense=False, **inputs):
    """Compares the first output, at the tokens that are no padding, and every parameter's gradient."""
    expected, actual = eager(**inputs)[0], fused(**to_card(inputs))[0]
    keep = inputs.get("attention_mask") if keep is None else keep
    weight = torch.ones(1) if keep is None else keep[..., None].float()
    same_outputs_and_gradients(eager, fused, expected * weight, actual * weight.to("cuda"))
    assert routes.ATTENTION, "the engine did not run"
    assert took_a_dense_mask() == dense


def same_generation(eager, fused, new_tokens=6, cache=None, tolerance=2e-4, **inputs):
    options = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False, "disable_compile": True}
    options |= {"return_dict_in_generate": True, "output_logits": True, "cache_implementation": cache}
    expected, actual = eager.generate(**inputs, **options), fused.generate(**to_card(inputs), **options)
    close(torch.stack(actual.logits), torch.stack(expected.logits), tolerance)
    assert routes.ATTENTION, "the engine did not run"
    assert not took_a_dense_mask()
