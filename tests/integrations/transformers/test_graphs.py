"""Static-cache generation gives the same tokens with and without a graph, and the graph holds the fused operators."""

import pytest
import torch
import transformers

from fusion_support import card_calls
from graph_support import captured
from npu_compat.core import routes
from support import close
from tiny_transformers import TEXT, padding, text

NEW_TOKENS = {"max_new_tokens": 6, "eos_token_id": [], "do_sample": False}
FAMILIES = {"Qwen3": {}, "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}}


def build(family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**TEXT | FAMILIES[family] | {"num_hidden_layers": 1})
    return getattr(transformers, f"{family}ForCausalLM")(config).eval()


@pytest.mark.filterwarnings("error:npu_compat")
@pytest.mark.usefixtures("fresh_compiler")
def test_generate_with_a_compile_config_replays_its_decoding_step():
    model, prompt, mask = build("Qwen3"), text(2, 5), padding("..111", "11111")
    expected = model.generate(prompt, attention_mask=mask, **NEW_TOKENS)
    options = {"cache_implementation": "static", "compile_config": transformers.CompileConfig(), **NEW_TOKENS}
    model.cuda()
    with card_calls() as calls:
        actual = model.generate(prompt.cuda(), attention_mask=mask.cuda(), **options)
    assert actual.tolist() == expected.tolist()
    assert all(routes.FUSIONS[f"{kind} in compiled code"]["fused"] for kind in ("norm", "rotary", "gated MLP"))
    # The prompt, the first step, and two captures. The other steps launch nothing.
    assert calls["embedding"] <= 4


@pytest.mark.filterwarnings("ignore:npu_compat")
@pytest.mark.usefixtures("fresh_compiler")
def test_sdpa_trains_in_a_compiled_graph():
    """From torch_npu 2.10 its operator also returns a seed, which is on the CPU."""

    def loss(q):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).square().sum()

    compiled = torch.compile(loss, mode="reduce-overhead")
    for values in torch.randn(3, 1, 2, 8, 16):
        ours, theirs = values.cuda().requires_grad_(), values.clone().requires_grad_()
        compiled(ours).backward(), loss(theirs).backward()
        close(ours.grad, theirs.grad, 1e-3)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_decoding_step_captured_by_hand(family):
    model, prompt = build(family), text(1, 5)
    expected = model.generate(prompt, **NEW_TOKENS)[0, 5:].tolist()
    cache, position = transformers.StaticCache(model.cuda().config, max_cache_len=16), torch.arange(5, device="cuda")

    def step(tokens):
        return model(tokens, None, position[None], cache, cache_position=position).logits[:, -1:].argmax(-1)

    token, position = step(prompt.cuda()), position[-1:] + 1
    actual = [token.item(), token.copy_(step(token)).item()]
    with card_calls() as calls:
        graph, _ = captured(lambda: (position.add_(1), token.copy_(step(token))))
    for _ in range(4):
        graph.replay()
        actual.append(token.item())
    assert actual == expected and len(set(actual)) > 2
    assert calls["npu_rms_norm"] == 5 and calls["npu_swiglu"] == 1
