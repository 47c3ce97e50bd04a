"""Encoders and cross-attention against eager attention."""

import pytest
import torch
import transformers

from npu_compat.core import routes
from npu_compat.core.routes import FallbackWarning
from support import close
from tiny_transformers import (
    IS_VERSION_4,
    MIXED_LAYERS,
    TEXT,
    both_names,
    build,
    padding,
    same_as_eager,
    same_generation,
    text,
    to_card,
    twins,
)

MASK = padding("111111111111", "1111111.....")
ENCODER = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
ENCODER |= {"num_attention_heads": 2, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "init_std": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
for part in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 32}


@both_names
@pytest.mark.skipif(IS_VERSION_4, reason="this BERT has attention code of its own")
def test_bert(name):
    eager, fused = twins(transformers.BertModel, transformers.BertConfig(**ENCODER), name)
    same_as_eager(eager, fused, input_ids=text(2, 12))
    same_as_eager(eager, fused, keep=torch.ones(2, 12), input_ids=text(2, 12), attention_mask=MASK)


@both_names
def test_distilbert(name):
    """In transformers 4 it calls the flash helper itself."""
    config = transformers.DistilBertConfig(vocab_size=64, dim=32, hidden_dim=32, n_layers=2, n_heads=2)
    config.initializer_range = 0.2
    same_as_eager(*twins(transformers.DistilBertModel, config, name), input_ids=text(2, 12), attention_mask=MASK)


@both_names
def test_modernbert_with_local_layers(name):
    """In transformers 4 it calls flash_attn itself, which takes half precision only."""
    options = {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2}
    config = transformers.ModernBertConfig(**ENCODER, **options, reference_compile=False)
    eager, fused = twins(transformers.ModernBertModel, config, name)
    inputs = {"input_ids": text(2, 12), "attention_mask": MASK}
    if IS_VERSION_4:
        close(fused.half()(**to_card(inputs))[0].cpu()[MASK.bool()], eager(**inputs)[0][MASK.bool()], 3e-2)
        assert routes.ATTENTION["npu_fusion_attention TND"] == 2
    else:
        same_as_eager(eager, fused, **inputs)


@both_names
@pytest.mark.parametrize("decoder_length", [5, 12], ids=["shorter", "as long as the source"])
def test_bart(name, decoder_length):
    config = transformers.BartConfig(**SEQ2SEQ, max_position_embeddings=32, dropout=0.0)
    eager, fused = twins(transformers.BartForConditionalGeneration, config, name)
    inputs = {"input_ids": text(2, 12), "attention_mask": MASK, "decoder_input_ids": text(2, decoder_length)}
    same_as_eager(eager, fused, keep=torch.ones(2, decoder_length), **inputs)


@both_names
@pytest.mark.parametrize("reentrant", [False, True])
def test_offloaded_checkpointing_when_the_mask_is_a_positional_argument(name, reentrant):
    config = transformers.BartConfig(**SEQ2SEQ, max_position_embeddings=32, dropout=0.0)
    eager, fused = twins(transformers.BartForConditionalGeneration, config, name)
    fused.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = {"input_ids": text(2, 12), "attention_mask": MASK, "decoder_input_ids": text(2, 5), "use_cache": False}
    with torch.autograd.graph.save_on_cpu():
        same_as_eager(eager, fused, keep=torch.ones(2, 5), **inputs)


@both_names
def test_whisper(name):
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16}
    tokens = {"decoder_start_token_id": 1, "suppress_tokens": None, "begin_suppress_tokens": None}
    eager, fused = twins(
        transformers.WhisperForConditionalGeneration, transformers.WhisperConfig(**SEQ2SEQ, **sizes, **tokens), name
    )
    features = torch.randn(2, 8, 20)
    same_as_eager(eager, fused, input_features=features, decoder_input_ids=text(2, 5))
    for cache in (None, "static"):
        same_generation(eager, fused, 4, cache, input_features=features)


@both_names
def test_bart_generation(name):
    config = transformers.BartConfig(**SEQ2SEQ, max_position_embeddings=32, forced_eos_token_id=None)
    eager, fused = twins(transformers.BartForConditionalGeneration, config, name)
    same_generation(eager, fused, 4, input_ids=text(2, 12), attention_mask=MASK)


@both_names
def test_a_decoder_made_bidirectional(name):
    config = transformers.Gemma3TextConfig(**TEXT, **MIXED_LAYERS, use_bidirectional_attention=True)
    eager, fused = twins(transformers.Gemma3TextModel, config, name)
    same_as_eager(eager, fused, input_ids=text(2, 12), attention_mask=MASK)


@pytest.mark.skipif(IS_VERSION_4, reason="this T5 has attention code of its own")
def test_a_learned_position_bias():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    eager, fused = twins(transformers.T5Model, config, "npu_fused")
    inputs = {"input_ids": text(2, 12), "attention_mask": MASK, "decoder_input_ids": text(2, 5)}
    same_as_eager(eager, fused, keep=torch.ones(2, 5), **inputs)


@both_names
@pytest.mark.skipif(not IS_VERSION_4, reason="transformers 5 has no head masks")
def test_head_mask(name):
    eager, fused = twins(transformers.BartModel, transformers.BartConfig(**SEQ2SEQ, max_position_embeddings=32), name)
    same_as_eager(eager, fused, input_ids=text(), head_mask=torch.tensor([[0.0, 1.0]]))


def test_a_model_with_its_own_attention_keeps_it_and_says_so():
    config = transformers.BloomConfig(vocab_size=64, hidden_size=32, n_layer=1, n_head=2)
    with pytest.warns(FallbackWarning, match="BloomModel has attention code of its own"):
        model = build(transformers.BloomModel, config, "npu_fused")
    assert model.config._attn_implementation in ("eager", "sdpa")
