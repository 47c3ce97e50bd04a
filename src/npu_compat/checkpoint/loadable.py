"""Finds what keeps transformers from opening a folder whose weights are intact."""

from __future__ import annotations

import re

import safetensors

from npu_compat.checkpoint import json_files
from npu_compat.checkpoint.errors import Damaged, Problem
from npu_compat.checkpoint.folder import CONFIG, INDEX, WEIGHTS, Checkpoint

# The files that transformers reads for a tokenizer, a processor or generate(), with the size limit of each.
_COMPANIONS = {
    **dict.fromkeys(("tokenizer.json", "vocab.json"), json_files.MAX_INDEX_BYTES),
    **dict.fromkeys(
        (
            *("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
            *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
            "chat_template.json",
        ),
        json_files.MAX_CONFIG_BYTES,
    ),
}
_MARKS_OF_TRANSFORMERS = {"model_type", "architectures", "transformers_version"}
# from_pretrained(variant="fp16") reads model.fp16.safetensors.
_NAME_THAT_LOADS = re.compile(r"model(\.[\w-]+)?\.safetensors(\.index\.json)?")


def loading_problems(checkpoint: Checkpoint) -> list[Problem]:
    return checkpoint.loading_problems + _model_problems(checkpoint) + _companion_problems(checkpoint)


def _model_problems(checkpoint: Checkpoint) -> list[Problem]:
    # The folders of diffusers, peft and LeRobot have none of these keys, and name their files in their own ways.
    if checkpoint.config_file != CONFIG or not checkpoint.config.keys() & _MARKS_OF_TRANSFORMERS:
        return []
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or not model_type:
        return [Problem(CONFIG, None, 'transformers needs "model_type" to be a string that names the model')]
    return _name_problems(checkpoint) + ([] if checkpoint.problems else _format_problems(checkpoint))


def _name_problems(checkpoint: Checkpoint) -> list[Problem]:
    file = checkpoint.index_file or next(iter(checkpoint.shards), WEIGHTS)
    if _NAME_THAT_LOADS.fullmatch(file) or file == checkpoint.config.get("transformers_weights"):
        return []
    expected = INDEX if checkpoint.index_file else WEIGHTS
    return [Problem(file, None, f"transformers does not look for this name: rename it to {expected}")]


def _format_problems(checkpoint: Checkpoint) -> list[Problem]:
    problems = []
    for file in checkpoint.shards:
        with safetensors.safe_open(checkpoint.path / file, framework="numpy") as opened:
            metadata = opened.metadata()
        if metadata is not None and metadata.get("format") not in ("pt", "tf", "flax", "mlx"):
            message = 'transformers 4 refuses metadata that names no format: save it with metadata={"format": "pt"}'
            problems.append(Problem(file, None, message))
    return problems


def _companion_problems(checkpoint: Checkpoint) -> list[Problem]:
    problems: list[Problem] = []
    for name, max_bytes in _COMPANIONS.items():
        path = checkpoint.path / name
        if path.exists() or path.is_symlink():
            try:  # Each object is dropped once it is parsed, since a vocabulary would take hundreds of megabytes.
                problems += filter(None, [json_files.read(path, max_bytes, lambda pairs: {}).encoding_problem])
            except Damaged as damage:
                problems += damage.problems
    return problems
