"""Which layers become int8, and the compressed-tensors configuration that says so."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from npu_compat.checkpoint import floats
from npu_compat.checkpoint.errors import Refused
from npu_compat.checkpoint.fp8 import Scheme, Weight, quantization_configs

EXPERTS_NOTE = "transformers 5 loads int8 experts only on an Ascend machine, after `import npu_compat`"

_FORMAT = "int-quantized"
_HEADS = "lm_head|embed_out|proj_out|output_projection|vocab_projector"
_TOWERS = r"visual|vision_\w+|audio_\w+|\w*projector"
# Embeddings, heads, norms and routers. mlp.gate routes; mlp.gate_proj does not.
_SENSITIVE = re.compile(
    r"(^|\.)(\w*embed\w*|wte|wpe|lm_head|shared_head|\w*router\w*)(\.|$)"
    r"|(^|\.)(\w*norm\w*|head|output|score|classifier|gate|gate\.wg|\w*expert_gate|weights_proj|eh_proj)$"
)
# Only nn.Linear weights load as int8, and a header does not say which those are, so they are chosen by name.
_LINEAR = re.compile(
    r"\.\d+\.(.*\.)?(\w*proj\w*|\w*dense\w*|\w*linear\w*|(c_)?fc\w*|lin\d|\w_lin|out_lin|c_attn|w\d?|w?[qkvo]"
    r"|wi(_\d)?|up|down|w(q|kv)_[ab]|[wW]?qkv|W_pack|query|key|value|query_key_value|to_[qkv])$"
)
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


def choose(weights: Mapping[str, Weight], scheme: Scheme | None, config: Mapping[str, Any]) -> set[str]:
    """The names of the weights to quantise."""
    if config.get("model_type") in _CONV1D_MODELS:
        raise Refused(f"w8a8 quantises nn.Linear layers, and {config['model_type']} is built of Conv1D")
    is_fp8 = any(weight.scale for weight in weights.values())
    excluded = _exclusion_pattern(scheme.excluded if scheme else ())
    chosen = set()
    for name, (tensor, scale, _) in weights.items():
        module = name.removesuffix(".weight")
        if len(tensor.shape) == 3 and re.search(r"\bexperts\.\w*(proj|w\d)(\.weight|_weight)?$", name):
            raise Refused(
                f"{name} stacks all experts in one tensor, and compressed-tensors needs a matrix for each. "
                "Use --to bf16, or a release of the model that stores its experts apart"
            )
        if module == name or len(tensor.shape) != 2 or not tensor.elements or _SENSITIVE.search(module):
            continue
        if is_fp8:
            # A layer that the FP8 source left unquantised stays so, whether or not the config lists it.
            is_wanted = scale is not None
        else:
            is_tower = re.search(rf"(^|\.)({_TOWERS})\.", module)
            is_wanted = tensor.dtype in floats.WIDE and bool(_LINEAR.search(module)) and not is_tower
        if is_wanted and not excluded.search(module):
            chosen.add(name)
    if not chosen:
        raise Refused("w8a8 found no linear layer to quantise in this checkpoint")
    return chosen


def is_format_of(config: Mapping[str, Any]) -> bool:
    return any(isinstance(each, dict) and each.get("format") == _FORMAT for each in quantization_configs(config))


def has_experts(int8_names: Iterable[str]) -> bool:
    return any(re.search(r"\.experts\.\d+\.", name) for name in int8_names)


def _exclusion_pattern(entries: Collection[str]) -> re.Pattern[str]:
    """Entries name a module or its parent, whole or by its end, and may be globs or "re:" patterns."""
    patterns = ["(?!)"]
    for entry in entries:
        if entry.startswith("re:"):
            patterns.append(f"^(?:{entry[3:]})")
        elif "*" in entry:
            patterns.append("^" + fnmatch.translate(entry))
    plain = [re.escape(entry.removesuffix(".weight").strip(".")) for entry in entries if entry]
    if plain:
        patterns.append(rf"(?:^|\.)(?:{'|'.join(plain)})(?:\.|$)")
    try:
        return re.compile("|".join(patterns))
    except re.error as error:
        raise Refused(f"the source's list of excluded modules holds a bad pattern ({error})") from error


def quantization_config(weights: Mapping[str, Weight], chosen: Collection[str]) -> dict[str, Any]:
    int8 = {"num_bits": 8, "type": "int", "symmetric": True, "group_size": None}
    group = {
        "targets": ["Linear"],
        "weights": {**int8, "strategy": "channel", "dynamic": False},
        "input_activations": {**int8, "strategy": "token", "dynamic": True},
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": _ignore_list(weights, chosen),
        "kv_cache_scheme": None,
    }


def _ignore_list(weights: Mapping[str, Weight], chosen: Collection[str]) -> list[str]:
    """Every unquantised matrix, by its name in the checkpoint and by a pattern, since loaders rename prefixes."""
    quantised = [name.removesuffix(".weight") for name in chosen]
    left = [
        name.removesuffix(".weight")
        for name, weight in weights.items()
        if name.endswith(".weight") and len(weight.tensor.shape) == 2 and name not in chosen
    ]
    is_safe: dict[str, bool] = {}

    def first_safe(*candidates: str) -> list[str]:
        for ending in candidates:
            pattern = rf"(.*\.)?{ending}$"
            if pattern not in is_safe:
                is_safe[pattern] = not any(map(re.compile(pattern).match, quantised))
            if is_safe[pattern]:
                return [f"re:{pattern}"]
        return []

    # A tied lm_head has no tensor in the checkpoint, so it is listed by name.
    patterns = first_safe(rf"({_HEADS}|predictions\.decoder|lm_head\.decoder)", "lm_head")
    for module in left:
        ending = re.escape(re.sub(r"^((model|language_model|transformer)\.)+", "", module))
        tower = re.search(rf"(?:^|\.)({_TOWERS})\.", module)
        whole_tower = [rf"{tower[1]}\..*"] if tower else []
        patterns += first_safe(*whole_tower, re.sub(r"(?<=\\\.)\d+(?=\\\.)", r"\\d+", ending), ending)
    return list(dict.fromkeys(["lm_head", *sorted(left), *sorted(patterns)]))
