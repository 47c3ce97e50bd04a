"""Everything that a conversion will write, decided from the source's headers alone."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from npu_compat.checkpoint import encode, floats, folder, fp8, w8a8
from npu_compat.checkpoint.errors import Damaged, Refused
from npu_compat.checkpoint.fp8 import Weight

_UNSPLIT_BYTES = 400_000_000
_WEIGHT_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|distcp)(\.index\.json)?")
_DESCRIBES_OLD_FORMAT = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json", "recipe.yaml")
# Models hold these in float32 whatever their dtype.
_STAYS_WIDE = re.compile(r"(correction_bias|A_log|dt_bias|inv_freq)$")


class Step(NamedTuple):
    weight: Weight
    encode: Callable[[Weight], encode.Encoded]

    def output_sizes(self) -> dict[str, int]:
        tensor = self.weight.tensor
        if self.encode is encode.as_int8:
            return {tensor.name: tensor.elements, f"{tensor.name}_scale": 2 * tensor.shape[0]}
        return {tensor.name: 2 * tensor.elements if self.encode is encode.as_bf16 else tensor.size}

    def output_bytes(self) -> int:
        return sum(self.output_sizes().values())


class ConversionPlan(NamedTuple):
    source: Path
    target: str
    shards: dict[str, list[Step]]  # By the name of the file to write.
    documents: dict[str, bytes]  # The index, then config.json.
    copied: list[str]
    not_copied: list[str]

    def fingerprint(self) -> str:
        """Equal for two plans that write the same tensors to the same files, under the same configuration."""
        digest = hashlib.sha256(self.documents[folder.CONFIG])
        for file, steps in self.shards.items():
            layout = [(step.weight.tensor[:3], step.weight.block, step.output_bytes()) for step in steps]
            digest.update(json.dumps([file, layout]).encode())
        return digest.hexdigest()


def make_plan(source: Path, target: str) -> ConversionPlan:
    checkpoint = folder.read_checkpoint(source)
    if checkpoint.outside:
        raise Refused(str(checkpoint.outside[0]))
    if checkpoint.problems:
        raise Damaged(*checkpoint.problems)
    if checkpoint.config_file != folder.CONFIG:
        raise Refused(f"{source} holds an adapter, not a model: merge it into its base model first")
    scheme = fp8.read_scheme(checkpoint.config)
    weights = fp8.pair_with_scales(checkpoint.tensors, scheme)
    for name, weight in weights.items():
        if weight.tensor.dtype not in floats.NAMES:
            raise Refused(f"unknown quantisation scheme: {name} is {weight.tensor.dtype}")

    int8 = w8a8.choose(weights, scheme, checkpoint.config) if target == "w8a8" else set()
    narrowed = _to_narrow(weights) if target == "bf16" else set()
    config = _without_quantisation(checkpoint.config, as_bf16=target == "bf16")
    if "dtype" not in config and "torch_dtype" not in config:
        config["torch_dtype"] = "bfloat16"
    if int8:
        config["quantization_config"] = w8a8.quantization_config(weights, int8)

    def step_for(name: str) -> Step:
        if name in int8:
            return Step(weights[name], encode.as_int8)
        return Step(weights[name], encode.as_bf16 if weights[name].scale or name in narrowed else encode.unchanged)

    limit = max(_UNSPLIT_BYTES, *checkpoint.shard_bytes())
    parts = [
        part
        for tensors in checkpoint.shards.values()
        for part in _split([step_for(tensor.name) for tensor in tensors if tensor.name in weights], limit)
    ]
    stem = re.sub(r"\.safetensors.*", "", checkpoint.index_file or next(iter(checkpoint.shards)))
    documents = {}
    if len(parts) == 1 and checkpoint.index_file is None:
        shards = {f"{stem}.safetensors": parts[0]}
    else:
        shards = {f"{stem}-{n:05}-of-{len(parts):05}.safetensors": part for n, part in enumerate(parts, 1)}
        documents[f"{stem}.safetensors.index.json"] = _as_json(_index(shards))
    documents[folder.CONFIG] = _as_json(config)
    own = {*checkpoint.shards, checkpoint.index_file or "", folder.CONFIG}
    return ConversionPlan(source, target, shards, documents, *_other_files(source, own))


def _to_narrow(weights: Mapping[str, Weight]) -> set[str]:
    """A float32 or float16 model is cast. A bf16 model keeps its few float32 tensors, which are deliberate."""
    elements: Counter[str] = Counter()
    for tensor, _, _ in weights.values():
        if tensor.dtype in floats.WIDE:
            elements[tensor.dtype] += tensor.elements
    cast = {"F16", *(dtype for dtype, _ in elements.most_common(1))} - {"BF16"}
    return {name for name, weight in weights.items() if weight.tensor.dtype in cast and not _STAYS_WIDE.search(name)}


def _without_quantisation(config: Mapping[str, Any], as_bf16: bool) -> dict[str, Any]:
    result = {}
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and isinstance(value, str) and (as_bf16 or "float8" in value):
            result[key] = "bfloat16"
        elif key not in ("quantization_config", "compression_config"):
            result[key] = _without_quantisation(value, as_bf16) if isinstance(value, dict) else value  # type: ignore[assignment]
    return result


def _split(steps: list[Step], limit: int) -> list[list[Step]]:
    """Even parts of about `limit` bytes at most, since each is held in memory until it is written."""
    total = sum(step.output_bytes() for step in steps) + 1
    count = -(-total // limit)
    parts: dict[int, list[Step]] = {}
    start = 0
    for step in steps:
        parts.setdefault((start + step.output_bytes() // 2) * count // total, []).append(step)
        start += step.output_bytes()
    return list(parts.values())


def _index(shards: Mapping[str, list[Step]]) -> dict[str, Any]:
    weight_map = {name: file for file, steps in shards.items() for step in steps for name in step.output_sizes()}
    total = sum(step.output_bytes() for steps in shards.values() for step in steps)
    return {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}


def _as_json(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _other_files(source: Path, own: Collection[str]) -> tuple[list[str], list[str]]:
    """What is copied (tokenizer, templates, code, licence), and what is not (other weights, with their folders)."""
    copied, not_copied = [], []
    for entry in sorted(source.iterdir()):
        if entry.name.startswith(".") or entry.name in own or entry.name == "__pycache__":
            continue
        if entry.is_symlink() and not entry.exists():
            raise Refused(f"{entry} is a broken link")
        files = [entry]
        if entry.is_dir() and not entry.is_symlink():
            files = sorted(Path(parent, name) for parent, _, names in os.walk(entry) for name in names)
        if entry.name in _DESCRIBES_OLD_FORMAT or any(_holds_weights(file) or not file.is_file() for file in files):
            not_copied.append(entry.name)
        else:
            copied += [str(file.relative_to(source)) for file in files]
    return copied, not_copied


def _holds_weights(file: Path) -> bool:
    return bool(_WEIGHT_FILE.fullmatch(file.name)) and not file.name.startswith(("tokenizer", "vocab"))
