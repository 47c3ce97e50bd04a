"""A Hugging Face folder: reads its configuration, and checks its index against its shards."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from npu_compat.checkpoint import json_files, shard
from npu_compat.checkpoint.errors import Damaged, Problem, Refused
from npu_compat.checkpoint.shard import Tensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
STAGING = ".npu-compat-staging"  # Where a conversion keeps each file until it is whole.

_NUMBERED_SHARD = re.compile(r".*\d+-of-\d+\.safetensors")


@dataclass
class Checkpoint:
    path: Path
    config: dict[str, Any] = field(default_factory=dict)
    config_file: str = CONFIG
    index_file: str | None = None
    shards: dict[str, list[Tensor]] = field(default_factory=dict)  # A shard that cannot be read has no tensors.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    # These stop transformers but not a conversion, which writes the config and the index anew.
    loading_problems: list[Problem] = field(default_factory=list)
    outside: list[Problem] = field(default_factory=list)  # The index's entries that lead out of the folder.
    other_files: list[str] = field(default_factory=list)  # safetensors files that are no part of the model.

    def shard_bytes(self) -> list[int]:
        return [(self.path / file).stat().st_size for file in self.shards if (self.path / file).is_file()]


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads every header and no values. Damage is collected in the result, not raised."""
    if not path.is_dir():
        raise Refused(f"{path} is not a folder" if path.exists() else f"there is no folder {path}")
    checkpoint = Checkpoint(path)
    names = sorted(entry.name for entry in path.iterdir() if entry.name == STAGING or entry.name[0] != ".")
    files = [name for name in names if name.endswith(".safetensors")]
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    if STAGING in names and CONFIG not in names:
        message = "a conversion into this folder is unfinished: run the same `convert` command again"
        checkpoint.problems.append(Problem(CONFIG, None, message))
        return checkpoint
    if not files and not indexes:
        pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in names)
        raise Refused(f"{path} holds no safetensors files" + ("; pickled weights are not read" if pickled else ""))

    if CONFIG not in names and "adapter_config.json" in names:
        checkpoint.config_file = "adapter_config.json"
    checkpoint.config = _read_json(checkpoint, checkpoint.config_file, json_files.MAX_CONFIG_BYTES) or {}
    if INDEX in indexes or (len(indexes) == 1 and WEIGHTS not in files):
        checkpoint.index_file = INDEX if INDEX in indexes else indexes[0]
        _read_indexed(checkpoint, checkpoint.index_file)
    elif WEIGHTS in files:
        _read_shard(checkpoint, WEIGHTS)
    elif not indexes and (numbered := list(filter(_NUMBERED_SHARD.fullmatch, files))):
        checkpoint.problems.append(Problem(INDEX, None, "the file is missing, and the shards do not load without it"))
        for file in numbered:
            _read_shard(checkpoint, file)
    elif len(files) == 1:
        _read_shard(checkpoint, files[0])
    else:
        raise Refused(f"{path} has no {WEIGHTS} or {INDEX} to say which of these is the model: {', '.join(files)}")

    if not checkpoint.problems:  # With a broken index, a report of each unlisted shard would bury the cause.
        for file in files:
            if file not in checkpoint.shards:
                _judge_unlisted(checkpoint, file)
    if not checkpoint.tensors and not checkpoint.problems:
        checkpoint.problems.append(Problem(checkpoint.index_file or files[0], None, "there are no tensors"))
    return checkpoint


def _read_json(
    checkpoint: Checkpoint, file: str, max_bytes: int, hook: Callable[[Any], Any] | None = None
) -> dict[str, Any] | None:
    try:
        content, encoding_problem = json_files.read(checkpoint.path / file, max_bytes, hook)
    except Damaged as damage:
        checkpoint.problems += damage.problems
        return None
    checkpoint.loading_problems += filter(None, [encoding_problem])
    return content


def _read_shard(checkpoint: Checkpoint, file: str) -> bool:
    checkpoint.shards[file] = []
    try:
        checkpoint.shards[file] = shard.read_tensors(checkpoint.path / file, file)
    except Damaged as damage:
        checkpoint.problems += damage.problems
        return False
    for tensor in checkpoint.shards[file]:
        first = checkpoint.tensors.setdefault(tensor.name, tensor)
        if first is not tensor:
            checkpoint.problems.append(tensor.problem(f"doubled: it is also in {first.file}"))
    return True


def _is_inside(folder: Path, file: str) -> bool:
    """The file may be a link, as in Hugging Face's cache, but its parent directory must lie inside the folder."""
    name = PurePosixPath(file)
    if "\0" in file or name.is_absolute() or ".." in name.parts or not name.parts:
        return False
    return (folder / name).parent.resolve().is_relative_to(folder.resolve())


def _read_indexed(checkpoint: Checkpoint, index_file: str) -> None:
    without_doubles = functools.partial(shard.without_doubles, file=index_file)
    index = _read_json(checkpoint, index_file, json_files.MAX_INDEX_BYTES, without_doubles)
    if index is None:
        return
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        checkpoint.problems.append(Problem(index_file, None, 'there is no "weight_map" from tensors to file names'))
        return
    if not isinstance(index.get("metadata"), dict):
        message = 'transformers needs a "metadata" object beside "weight_map": add "metadata": {}'
        checkpoint.loading_problems.append(Problem(index_file, None, message))
    listed: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        listed.setdefault(str(PurePosixPath(file)), []).append(name)

    readable = []
    for file, names in sorted(listed.items()):
        if not _is_inside(checkpoint.path, file):
            checkpoint.outside.append(Problem(index_file, names[0], f"{file!r} is outside the folder"))
        elif _read_shard(checkpoint, file):
            readable.append(file)
        elif checkpoint.problems[-1].tensor is None:
            others = f", with {len(names) - 1} more" if names[1:] else ""
            message = f"{checkpoint.problems[-1].message}, so this tensor is lost{others}"
            checkpoint.problems[-1] = Problem(file, names[0], message)
    checkpoint.problems += checkpoint.outside

    for file in readable:
        present = {tensor.name for tensor in checkpoint.shards[file]}
        for name in listed[file]:
            if name not in present:
                found = f"; it is in {checkpoint.tensors[name].file}" if name in checkpoint.tensors else ""
                checkpoint.problems.append(Problem(file, name, f"missing: the index places it in this file{found}"))
        for name in sorted(present.difference(weight_map)):
            checkpoint.problems.append(Problem(file, name, "extra: the index does not list it"))


def _judge_unlisted(checkpoint: Checkpoint, file: str) -> None:
    """What an earlier save left behind is damage. A companion, such as a value head, is not."""
    try:
        tensors = shard.read_tensors(checkpoint.path / file, file)
    except (Damaged, Refused):
        tensors = []
    doubled = next((tensor for tensor in tensors if tensor.name in checkpoint.tensors), None)
    first = tensors[0].name if tensors else None
    is_variant = re.fullmatch(r"\w+\.[\w-]+\.safetensors", file) or file.startswith("consolidated")
    if file == WEIGHTS:
        checkpoint.problems.append(Problem(file, first, f"transformers would load this and ignore {INDEX}"))
    elif doubled and not is_variant:
        checkpoint.problems.append(doubled.problem(f"doubled: it is also in {checkpoint.tensors[doubled.name].file}"))
    elif _NUMBERED_SHARD.fullmatch(file) and not is_variant:
        checkpoint.problems.append(Problem(file, first, "extra: no index lists this shard"))
    else:
        checkpoint.other_files.append(file)
