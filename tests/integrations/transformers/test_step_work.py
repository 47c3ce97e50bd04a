"""An unchanged layer launches no more than a hand port does, on both versions of transformers."""

import pytest
import torch
import transformers

from fusion_support import card_calls
from support import close
from tiny_transformers import TEXT, causal_twins, positions, text, to_card


def launches(family, layers):
    config = getattr(transformers, f"{family}Config")(**TEXT | {"num_hidden_layers": layers})
    model, tokens = getattr(transformers, f"{family}Model")(config).bfloat16().cuda(), text(1, 32).cuda()
    for _ in range(2):
        model.zero_grad()
        with card_calls() as training:
            (out := model(tokens, use_cache=False)[0]).backward(out.detach())
        with torch.no_grad():
            cache = model(tokens, use_cache=True)[1]
            with card_calls() as decoding:
                model(tokens[:, :1], None, None, cache)
    waits = training.pop("host_sync", 0) + decoding.pop("host_sync", 0)
    return torch.tensor([training.total() + training["matmul_backward"], decoding.total(), waits])


@pytest.mark.parametrize(("family", "most"), [("Llama", [63, 18, 0]), ("Qwen3", [67, 20, 0])])
def test_launches_in_training_and_decoding_and_waits(family, most):
    of_one_layer = launches(family, 2) - launches(family, 1)
    assert (of_one_layer <= torch.tensor(most)).all(), of_one_layer


@pytest.mark.filterwarnings("ignore:npu_compat")
@pytest.mark.parametrize(
    "inputs",
    [{"position_ids": positions([16], [7, 9])}, {"attention_mask": torch.arange(512.0).view(2, 1, 16, 16).sin()}],
    ids=["packed", "bias"],
)
def test_sdpa_keeps_a_mask_that_matters(inputs):
    eager, ours = causal_twins("Llama", "sdpa", use_cache=False)
    inputs = inputs | {"input_ids": text(2, 16)}
    close(ours(**to_card(inputs)).logits, eager(**inputs).logits, 2e-4)
