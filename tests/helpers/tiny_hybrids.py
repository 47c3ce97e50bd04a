"""Tiny hybrid models: one for each kind of recurrent layer that this release of transformers has."""

import transformers

from tiny_transformers import IS_VERSION_4, TEXT, twins

_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
OPTIONS = {
    "Qwen3Next": {**_DELTA, "mlp_only_layers": [0, 1]},
    "Bamba": {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "attn_layer_indices": [1], "head_dim": 8},
    "Lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "head_dim": 8},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
    | {"mamba_d_state": 4, "use_mamba_kernels": False, "head_dim": 8},
    **({} if IS_VERSION_4 else {"Qwen3_5Text": _DELTA}),
}
OPTIONS["Bamba"]["mamba_chunk_size"] = 16


def class_and_config(family, **options):
    config = getattr(transformers, f"{family}Config")(**{**TEXT, **OPTIONS[family], **options})
    return getattr(transformers, f"{family.removesuffix('Text')}ForCausalLM"), config


def hybrid_twins(family, name, **options):
    """The model with eager attention on the CPU, and its copy on the card."""
    return twins(*class_and_config(family, **options), name)
