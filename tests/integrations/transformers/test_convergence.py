"""Tiny models train fused and unfused on the card. Every step's loss and the final weights must agree."""

import copy
import runpy

import pytest
import torch
import transformers

from fusion_support import FUSED, card_calls
from npu_compat.core import routes
from npu_compat.integrations.transformers import loss as chunking
from npu_compat.kernels import checked
from support import REPOSITORY
from tiny_transformers import TEXT, text

STEPS = 4
FAMILIES = {
    "Llama": {},
    "Qwen3": {},  # Norms over each head.
    "Gemma2": {"attn_logit_softcapping": None},  # 1 + weight, and GeGLU.
    "Phi3": {"head_dim": 8},  # One projection for the gate and the value.
    "Olmo2": {},  # Float32 tables.
    "Glm4": {},  # Interleaved pairs, on half of the channels.
    "Helium": {"head_dim": 8},
    "DeepseekV3": {
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
    },
}


def train(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    for ids in text(2 * STEPS, 12).cuda().split(2):
        with card_calls() as calls:
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses), {name for name in FUSED if calls[name]}


def weights(model):
    return torch.cat([each.detach().flatten().float().cpu() for each in model.parameters()])


@pytest.mark.parametrize(("dtype", "of_loss", "of_update"), [(torch.float32, 1e-5, 1e-4), (torch.bfloat16, 5e-3, 0.08)])
@pytest.mark.parametrize("family", FAMILIES)
def test_fused_and_unfused_training_agree(family, dtype, of_loss, of_update, monkeypatch):
    monkeypatch.setattr(chunking, "_FEWEST_LOGITS", 1)
    routes.FUSIONS.clear()
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**{**TEXT, "initializer_range": 0.1, **FAMILIES[family]})
    fused = getattr(transformers, f"{family}ForCausalLM")(config).to(dtype).cuda().train()
    unfused, start = copy.deepcopy(fused), weights(fused)
    actual, operators = train(fused)
    assert operators == {"npu_rms_norm", "npu_rotary_mul", "npu_geglu" if family == "Gemma2" else "npu_swiglu"}
    assert {each["kind"] for each in routes.FUSIONS.values() if each["fused"]} == {
        "norm",
        "rotary",
        "gated MLP",
        "loss",
    }
    with checked.suspended():
        expected, operators = train(unfused)
    assert not operators
    torch.testing.assert_close(actual, expected, atol=0, rtol=of_loss)
    assert (weights(fused) - weights(unfused)).norm() <= of_update * (weights(unfused) - start).norm()


def test_the_census_tells_fused_from_own_code():
    results = runpy.run_path(REPOSITORY / "scripts" / "fusion_census.py")["census"](
        ["llama", "gpt_oss", "deepseek_v2", "cohere"]
    )
    assert "gpt_oss.apply_rotary_pos_emb" in results["Rotary functions"]["fused"]
    assert "deepseek_v2.apply_rotary_emb" in results["Rotary functions"]["fused"]
    assert results["Norms"]["own code"] == ["cohere.CohereLayerNorm"]
    assert [len(results[kind]["fused"]) for kind in ("Norms", "Gated MLPs")] == [3, 3]
