"""Any transformers architecture at a size that runs in a moment, with random weights."""

import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

IS_VERSION_4 = transformers.__version__.startswith("4.")
MAX_PARAMETERS = 12e6
MAPPINGS = {
    "causal": ["CAUSAL_LM"],
    "encoder": ["MASKED_LM"],
    "seq2seq": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "vlm": ["IMAGE_TEXT_TO_TEXT"],
    "audio": ["AUDIO_CLASSIFICATION", "SPEECH_SEQ_2_SEQ", "CTC"],
    "vision": ["IMAGE"],
}
NAMES_BY_SIZE = {
    128: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size encoder_vocab_size "
    "mamba_d_ssm",
    64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim out_hidden_size "
    "output_hidden_size projection_dim pooler_hidden_size cross_attention_hidden_size",
    32: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size dff "
    "shared_expert_intermediate_size ffn_hidden_size hidden_dim intermediate_size_mlp shared_intermediate_size "
    "dense_intermediate_size expert_ffn_hidden_size mlp_dim lru_width",
    16: "head_dim d_kv kv_channels v_head_dim attention_head_dim global_head_dim kv_lora_rank q_lora_rank qk_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_head max_source_positions",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_d_state mamba_chunk_size",
    6: "local_attention",
    5: "sliding_window sliding_window_size attention_window_size attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "encoder_num_attention_heads decoder_num_attention_heads linear_num_value_heads linear_num_key_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts zero_expert_num window_size mm_tokens_per_image index_topk",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth moe_k "
    "num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers num_experts_per_tok num_experts_per_token "
    "moe_topk top_k_experts attn_layer_period full_attention_interval global_attn_every_n_layers "
    "sliding_window_pattern",
    1: "n_shared_experts n_group topk_group first_k_dense_replace attn_layer_offset max_window_layers",
    0: "num_kv_shared_layers",
    0.15: "initializer_range init_std",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
# These are None in some default configurations that cannot run so.
NEEDED = {"num_experts_per_tok", "n_routed_experts", "num_experts", "n_group", "topk_group", "head_dim"}
NEEDED |= {"n_shared_experts"}
TOKEN_IDS = {"pad": 0, "bos": 1, "eos": 2, "dec": 1, "ima": 120, "vid": 121}
WITH_MROPE = {"qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v"}
# The defaults of these hybrids lack attention layers, need CUDA, or have sizes that depend on each other.
_INKLING = {"swa_num_attention_heads": 4, "swa_head_dim": 16, "unpadded_vocab_size": 128, "rel_extent": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
BY_MODEL_TYPE = {
    "bailing_hybrid": {"num_expert_group": 2, "layer_types": ["linear_attention", "full_attention"]},
    "bamba": {"attn_layer_indices": [1]},
    "glm5_next_text": {"num_key_value_heads": 4, "qk_rope_head_dim": 0, "index_kpool": 2, "index_head_dim": 16},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "inkling_text": _INKLING,
    "inkling2_text": _INKLING,
    "inkling2_loop_text": _INKLING,
    "jamba": {"use_mamba_kernels": False},
    # Compat: transformers < 5.0. Its LFM2 convolves padding under eager attention, which is then no reference.
    "lfm2": {} if IS_VERSION_4 else {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "zamba": {"use_mamba_kernels": False, "num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "hybrid_layer_ids": [1], "mamba_headdim": 16}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
}


def entries():
    """The class name for each (kind, model type) of transformers' auto mappings. ViT-MAE masks at random."""
    return {
        (kind, model_type): name if isinstance(name, str) else name[0]
        for kind, mappings in MAPPINGS.items()
        for mapping in mappings
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").items()
        if model_type != "vit_mae"
    }


def shrunk_value(name, value, fields, is_plain):
    depth = next(filter(None, map(fields.get, ("num_hidden_layers", "num_layers", "n_layer", "depth"))), 0)
    if name in SIZES and (type(value) in (int, float) or (value is None and name in NEEDED)):
        return SIZES[name]
    if name.endswith("num_key_value_heads"):
        return 4 if is_plain or "kv_lora_rank" in fields else 2
    if name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
        is_marker = name.startswith(("image", "video")) and ("start" in name or "end" in name)
        return 124 + ("end" in name) if is_marker else TOKEN_IDS.get(name[:3], 122 + ("end" in name))
    if isinstance(value, list) and len(value) == depth and len(value) > 2:  # One entry for each layer.
        kinds = [kind for place, kind in enumerate(value) if kind not in value[:place]]
        if len(kinds) > 2 and isinstance(value[0], str):
            return [kinds[0], next((kind for kind in kinds[1:] if "att" in kind), kinds[1])]
        return (kinds * 2)[:2]
    if isinstance(value, dict) and "mrope_section" in value:
        return {**value, "mrope_section": [2, 3, 3]}
    is_random = any(word in name for word in ("dropout", "pdrop", "layerdrop", "drop_path", "jitter"))
    return 0.0 if is_random and isinstance(value, float) else value


def shrunk(config, is_decoder, is_plain):
    """The configuration's fields. A plain one has no grouped heads, and no window that the default lacks."""
    old = config.to_dict()
    new = {
        name: shrunk(part, is_decoder, is_plain)
        if isinstance(part := vars(config).get(name), transformers.PretrainedConfig)
        else shrunk_value(name, value, old, is_plain)
        for name, value in old.items()
        if name not in ("transformers_version", "_name_or_path", "per_layer_config")
    }
    replaced = {"deepstack_visual_indexes": [0], "attention_types": [[["global", "local"], 1]]}
    replaced |= {"vision_feature_layer": -1, "conv_dim": [16] * len(old.get("conv_dim") or ())}
    new |= {name: value for name, value in replaced.items() if name in new}
    if "per_layer_config" in old and "global_head_dim" in inspect.getsource(type(config)):
        new["global_head_dim"] = 16
    if "qk_rope_head_dim" in old and "head_dim" in old:
        new["head_dim"] = 8
    if "fullatt_block_indexes" in new:
        new.update(fullatt_block_indexes=[1], window_size=56)
    if isinstance(new.get("image_size"), int) and isinstance(new.get("patch_size"), int):
        new["image_size"] = 4 * new["patch_size"]
    if config.model_type.removesuffix("_text") in WITH_MROPE and "vocab_size" in new:
        key = "rope_parameters" if "rope_parameters" in new else "rope_scaling"
        new[key] = {"rope_type": "default", **(new.get(key) or {}), "mrope_section": [2, 3, 3]}
    if "use_sliding_window" in new and not is_plain:
        new.update(use_sliding_window=True, sliding_window=5)
        new.pop("layer_types", None)
    elif config.model_type == "phimoe":  # Its checkpoints have a window, and its default has none.
        new["sliding_window"] = 5
    if new.get("pad_token_id", 0) is None:
        new["pad_token_id"] = 0
    if is_decoder and "is_decoder" in new:
        new["is_decoder"] = True
    return new | BY_MODEL_TYPE.get(config.model_type, {})


def tiny_config(kind, model_type, model_class, is_plain):
    fields = shrunk(CONFIG_MAPPING[model_type](), kind == "causal", is_plain)
    fields.pop("model_type", None)
    config = CONFIG_MAPPING[model_type](**fields)
    if kind == "causal" and type(getattr(config, "text_config", None)) is model_class.config_class:
        config = config.text_config
    if IS_VERSION_4:  # Its flash-attn route otherwise looks for a Linear layer to learn the dtype, and GPT-2 has none.
        config._pre_quantization_dtype = torch.float32
    with torch.device("meta"):
        size = sum(weight.numel() for weight in build(model_class, config, "eager").parameters())
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    return config


def build(model_class, config, name, weights=None):
    torch.manual_seed(0)
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=name).float().eval()
    if weights is not None:
        model.load_state_dict(weights)
    return model
