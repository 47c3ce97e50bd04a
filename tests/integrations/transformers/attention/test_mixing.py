"""Packed samples that a model cannot keep apart."""

import pytest
import torch
import transformers

from npu_compat.core import routes
from support import close
from tiny_transformers import IS_VERSION_4, TEXT, build, causal_twins, positions, text

REFUSAL = "packed samples cannot be kept apart"


def run(model, lengths):
    return model(text().cuda(), position_ids=positions(lengths).cuda())[0]


def with_a_convolution(name):
    model = causal_twins("Llama", name, num_hidden_layers=1)[1]
    model.model.layers[0].convolution = torch.nn.Conv1d(1, 1, 2)
    return model


def test_npu_fused_refuses_them():
    model = with_a_convolution("npu_fused")
    run(model, [16])
    with pytest.raises(ValueError, match=f"{REFUSAL} in llama, because it has recurrent, convolution"):
        run(model, [7, 9])
    assert not routes.snapshot()["fallbacks"]


def test_flash_attention_gives_cudas_result_and_a_notice():
    with pytest.warns(routes.FallbackWarning, match="packed samples may affect each other in llama"):
        run(with_a_convolution("flash_attention_2"), [7, 9])


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("ignore:npu_compat. in one compiled graph")
def test_one_graph_checks_every_call():
    model = with_a_convolution("npu_fused")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        close(run(compiled, [16]), run(model, [16]).cpu(), 2e-4)
        with pytest.raises(ValueError, match=REFUSAL):
            run(compiled, [7, 9])


@pytest.mark.filterwarnings("ignore:npu_compat")
def test_a_model_that_runs_under_another_name_refuses_them_too():
    """ModernBERT in transformers 4 runs its flash-attn class, and BLOOM its own attention."""
    if IS_VERSION_4:
        config = transformers.ModernBertConfig(**TEXT, cls_token_id=1, sep_token_id=2, reference_compile=False)
        model = build(transformers.ModernBertForMaskedLM, config, "npu_fused")
    else:
        config = transformers.BloomConfig(vocab_size=64, hidden_size=32, n_layer=1, n_head=2)
        model = build(transformers.BloomForCausalLM, config, "npu_fused")
    model.half().cuda()
    for part in (model, model.base_model):
        run(part, [16])
        with pytest.raises(ValueError, match=REFUSAL):
            run(part, [7, 9])
