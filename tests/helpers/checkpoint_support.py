"""Small checkpoints, quantised and read back by code that shares nothing with the product."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file

from npu_compat.cli import main

INDEX = "model.safetensors.index.json"


def blocks(shape, block):
    for i, j in itertools.product(*(range(-(-size // side)) for size, side in zip(shape, block, strict=True))):
        yield (i, j), (slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1]))


def quantise(weight, block, power_of_two=False):
    """The FP8 weight, its scales and the float32 values that they stand for, one block at a time."""
    codes, values = torch.empty(weight.shape, dtype=torch.float8_e4m3fn), torch.empty(weight.shape)
    scales = torch.empty([-(-size // side) for size, side in zip(weight.shape, block, strict=True)])
    for cell, area in blocks(weight.shape, block):
        scale = weight[area].float().abs().max().clamp(min=1e-12) / 448
        scales[cell] = 2 ** scale.log2().ceil() if power_of_two else scale
        codes[area] = (weight[area].float() / scales[cell]).clamp(-448, 448).to(codes.dtype)
        values[area] = codes[area].float() * scales[cell]
    return codes, scales, values


def quantise_projections(tensors, block):
    """The tensors to store, and the dense ones that they stand for."""
    stored, dense = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if "_proj" in name and "eh_proj" not in name and name.endswith(".weight"):
            stored[name], stored[f"{name}_scale_inv"], dense[name] = quantise(tensor, block)
    return stored, dense


def fp8_settings(block, **more):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block, **more}


def save(folder, tensors, config, shards=1):
    """Deals the tensors out in turn, which puts each scale in another shard than its weight."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    weight_map = dict(zip(sorted(tensors), itertools.cycle(files if shards > 1 else ["model.safetensors"])))
    for file in set(weight_map.values()):
        part = {name: tensors[name].contiguous() for name in tensors if weight_map[name] == file}
        save_file(part, folder / file, metadata={"format": "pt"})
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def read(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_shard(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def command(capsys, *arguments, status=0):
    """Runs `npu-compat checkpoint` in this process."""
    capsys.readouterr()
    actual = main(["checkpoint", *map(str, arguments)])
    printed = capsys.readouterr()
    assert actual == status, printed.out + printed.err
    return printed


def report(capsys, *arguments, status=0):
    return json.loads(command(capsys, *arguments, "--json", status=status).out)


def deepseek_like():
    """Tensors under DeepSeek-V3's and GLM's names: a dense layer, an expert layer and a draft layer."""
    shapes = {
        "model.embed_tokens": (50, 40),
        "model.layers.0.input_layernorm": (40,),
        "model.layers.0.self_attn.kv_a_proj_with_mqa": (36, 40),
        "model.layers.0.mlp.gate_proj": (64, 40),
        "model.layers.1.mlp.gate": (2, 40),
        "model.layers.1.mlp.experts.0.down_proj": (40, 32),
        "model.layers.1.mlp.experts.1.down_proj": (40, 32),
        "model.layers.1.mlp.shared_experts.up_proj": (17, 40),
        "model.layers.2.eh_proj": (40, 80),
        "model.layers.2.embed_tokens": (50, 40),
        "model.layers.2.shared_head.head": (50, 40),
        "model.layers.2.self_attn.o_proj": (40, 48),
        "lm_head": (50, 40),
    }
    generator = torch.Generator().manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}
    return {**tensors, "model.layers.1.mlp.gate.e_score_correction_bias": torch.randn(2, generator=generator)}


def fp8_folder(folder, shards=3, **settings):
    """Saves `deepseek_like` in FP8, and returns the dense tensors that it stands for."""
    stored, dense = quantise_projections(deepseek_like(), (16, 16))
    config = {"model_type": "deepseek_v3", "torch_dtype": "bfloat16"}
    save(folder, stored, {**config, "quantization_config": fp8_settings([16, 16], **settings)}, shards)
    (folder / "tokenizer.json").write_text('{"words": 3}')
    return dense


def tiny_model(kind):
    import transformers

    if kind == "llava":
        vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_model("llama").config.to_dict())
        return transformers.LlavaForConditionalGeneration(config).bfloat16()
    common = {"vocab_size": 96, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2}
    common |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    experts = {"moe_intermediate_size": 40, "num_experts_per_tok": 2}
    attention = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    settings = {
        "llama": {"tie_word_embeddings": True},
        "qwen3_moe": {"num_experts": 2, "head_dim": 16, **experts},
        "deepseek_v3": {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | experts
        | attention,
    }[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **common, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).bfloat16()


def save_model_twice(root, model, block=(32, 32)):
    """An FP8 folder, and a bf16 one with the values that it stands for."""
    model.save_pretrained(root / "original")
    config = json.loads((root / "original" / "config.json").read_text())
    stored, dense = quantise_projections(read(root / "original"), block)
    fp8 = save(root / "fp8", stored, {**config, "quantization_config": fp8_settings(block)}, shards=2)
    return fp8, save(root / "reference", {name: tensor.bfloat16() for name, tensor in dense.items()}, config)
