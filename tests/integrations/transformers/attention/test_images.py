"""Vision-language models against eager attention."""

import pytest
import torch
import transformers

from npu_compat.core import routes
from support import close
from tiny_transformers import (
    IS_VERSION_4,
    MIXED_LAYERS,
    TEXT,
    both_names,
    build,
    padding,
    positions,
    same_as_eager,
    same_generation,
    text,
    to_card,
    took_a_dense_mask,
    twins,
)

pytestmark = both_names

IMAGE = 3
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
SIGLIP |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}


def with_images(*rows):
    """From rows such as "..tiiiitt": padding, text, and images of four tokens."""
    is_image = torch.tensor([[mark == "i" for mark in row] for row in rows])
    return {
        "input_ids": text(*is_image.shape).masked_fill(is_image, IMAGE),
        "attention_mask": padding(*(row.replace("i", "1").replace("t", "1") for row in rows)),
        "token_type_ids": is_image.long(),
        "pixel_values": torch.randn(int(is_image.sum()) // 4, 3, 8, 8, generator=torch.Generator().manual_seed(4)),
    }


def gemma3(name, window):
    layers = {**TEXT, **MIXED_LAYERS, "sliding_window": window, "query_pre_attn_scalar": 16}
    config = transformers.Gemma3Config(
        text_config=layers, vision_config=SIGLIP, mm_tokens_per_image=4, image_token_index=IMAGE
    )

    def project(model):
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.3)

    return twins(transformers.Gemma3ForConditionalGeneration, config, name, project)


@pytest.mark.parametrize("window", [6, 3], ids=["window over an image", "window inside an image"])
def test_gemma3_with_several_images_windows_and_padding(name, window):
    eager, fused = gemma3(name, window)
    same_as_eager(eager, fused, **with_images("tiiiittiiiitttiiii", "....iiiitttttttttt", "ttttttttiiiit....."))
    same_as_eager(eager, fused, **with_images("ttiiiitttt"))
    assert "chunked" not in routes.ATTENTION


def test_gemma3_packed(name):
    eager, fused = gemma3(name, 6)
    inputs = with_images("tiiiitttiiiitt") | {"position_ids": positions((6, 8)), "attention_mask": None}
    same_as_eager(eager, fused, **inputs, use_cache=False)


@pytest.mark.parametrize("cache", [None, "static"])
def test_gemma3_generates_after_an_image(name, cache):
    same_generation(*gemma3(name, 6), 4, cache, **with_images("tiiiitiiiit", "...ttiiiitt"))


def paligemma(name):
    config = transformers.PaliGemmaConfig(
        text_config={**TEXT, "model_type": "gemma"},
        vision_config={**SIGLIP, "model_type": "siglip_vision_model"},
        image_token_index=IMAGE,
        vocab_size=TEXT["vocab_size"],
        projection_dim=TEXT["hidden_size"],
        hidden_size=TEXT["hidden_size"],
    )
    return twins(transformers.PaliGemmaForConditionalGeneration, config, name)


def test_paligemma_prefix_and_suffix(name):
    eager, fused = paligemma(name)
    inputs = with_images("iiiitttttttt", "..iiiitttttt", "iiiittttt...")
    inputs["token_type_ids"] = padding(".......11111", ".........111", "......111...")
    same_as_eager(eager, fused, **inputs)

    labels = inputs["input_ids"].masked_fill(inputs["token_type_ids"] == 0, -100)
    expected, actual = eager(**inputs, labels=labels), fused(**to_card(inputs), labels=labels.to("cuda"))
    keep = inputs["attention_mask"].bool()
    close(actual.logits.cpu()[keep], expected.logits[keep], 2e-4)
    assert not took_a_dense_mask()


@pytest.mark.parametrize("cache", [None, "static"])
def test_paligemma_generates(name, cache):
    inputs = with_images("iiiitttt", "..iiiitt")
    same_generation(*paligemma(name), 4, cache, **inputs | {"token_type_ids": torch.zeros(2, 8, dtype=torch.long)})


def qwen_config():
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1], "initializer_range": 0.2}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10000.0}
    layers = {key: value for key, value in TEXT.items() if key != "head_dim"}
    layers["rope_scaling" if IS_VERSION_4 else "rope_parameters"] = rope
    tokens = {"image_token_id": IMAGE, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
    return transformers.Qwen2_5_VLConfig(text_config=layers, vision_config=vision, **tokens)


def test_qwen_vl(name):
    eager, fused = twins(transformers.Qwen2_5_VLForConditionalGeneration, qwen_config(), name)
    ids = text(2, 18)
    ids[0, 1:15], ids[1, 8:14] = torch.tensor([5, *[IMAGE] * 12, 6]), torch.tensor([5, *[IMAGE] * 4, 6])
    inputs = {
        "input_ids": ids,
        "attention_mask": padding("1" * 18, "." * 6 + "1" * 12),
        "image_grid_thw": torch.tensor([[1, 6, 8], [1, 4, 4]]),
        "pixel_values": torch.randn(64, 3 * 2 * 2 * 2),
    }
    if not IS_VERSION_4:
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    same_as_eager(eager, fused, **inputs)
    routes.reset()
    fused(**to_card(inputs))
    assert {"npu_fusion_attention TND": 3 + TEXT["num_hidden_layers"]} == routes.ATTENTION
    same_generation(eager, fused, 3, **inputs)


def test_switching_a_loaded_model(name):
    eager, fused = paligemma("eager")
    fused.cpu().set_attn_implementation(name)
    inputs = with_images("iiiitttt") | {"token_type_ids": padding("......11")}
    same_as_eager(eager, fused.to("cuda"), **inputs)

    qwen = build(transformers.Qwen2_5_VLForConditionalGeneration, qwen_config(), "sdpa")
    qwen.set_attn_implementation(name)
    assert qwen.config.vision_config._attn_implementation == "flash_attention_2"
    assert qwen.config.text_config._attn_implementation == name
