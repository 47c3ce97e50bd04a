"""Says whether a checkpoint is whole, and what it holds."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from npu_compat.checkpoint import floats, fp8, w8a8
from npu_compat.checkpoint.errors import Damaged, Problem, Refused
from npu_compat.checkpoint.folder import Checkpoint, read_checkpoint
from npu_compat.checkpoint.loadable import loading_problems
from npu_compat.checkpoint.shard import Tensor
from npu_compat.checkpoint.workers import in_threads, progress_bar

_SCALE_ENDINGS = ("_scale_inv", ".weight_scale", ".input_scale", ".activation_scale")


def verify(path: Path, load: bool = False, trust_remote_code: bool = False) -> dict[str, Any]:
    """The result is fit for ``json.dumps``. Raises Refused if there is nothing to judge, or no means to."""
    checkpoint = read_checkpoint(path)
    problems = checkpoint.problems or _scale_problems(checkpoint) + _placeholder_problems(checkpoint)
    problems = problems + loading_problems(checkpoint)
    notes = [f"{file} is no part of the model, and was not checked" for file in checkpoint.other_files]
    loaded = None
    if load and problems:
        notes.append("the model was not rebuilt, since its files are damaged")
    elif load:  # Rebuilding may be refused, so it comes before the long read of the values.
        from npu_compat.checkpoint.rebuild import rebuild

        rebuilt = rebuild(checkpoint, trust_remote_code)
        loaded, problems, notes = rebuilt.summary, rebuilt.problems, notes + rebuilt.notes
    problems = problems + _value_problems(checkpoint)

    tensors = checkpoint.tensors.values()
    dtypes = Counter(floats.NAMES.get(tensor.dtype, tensor.dtype) for tensor in tensors)
    return {
        "path": str(path),
        "whole": not problems,
        "model_type": checkpoint.config.get("model_type"),
        "shards": len(checkpoint.shards),
        "bytes": sum(checkpoint.shard_bytes()),
        "tensors": len(tensors),
        "parameters": sum(tensor.elements for tensor in tensors if not tensor.name.endswith(_SCALE_ENDINGS)),
        "dtypes": dict(dtypes.most_common()),
        "load": loaded,
        "problems": [problem._asdict() for problem in problems],
        "notes": notes,
    }


def _scale_problems(checkpoint: Checkpoint) -> list[Problem]:
    if w8a8.is_format_of(checkpoint.config):
        return [
            tensor.problem(f"its scale, {name}_scale, is missing")
            for name, tensor in checkpoint.tensors.items()
            if tensor.dtype == "I8" and name.endswith(".weight") and f"{name}_scale" not in checkpoint.tensors
        ]
    try:
        fp8.pair_with_scales(checkpoint.tensors, fp8.read_scheme(checkpoint.config))
    except Damaged as damage:
        return list(damage.problems)
    except Refused:  # Other schemes have scales of their own, which are not judged.
        pass
    return []


def _placeholder_problems(checkpoint: Checkpoint) -> list[Problem]:
    """One empty weight can be meant. Several are what ZeRO-3 and FSDP save when the parameters were not gathered."""
    empty = [each for each in checkpoint.tensors.values() if each.shape == (0,) and each.name.endswith(".weight")]
    message = "it is empty: gather the parameters before saving under ZeRO-3 or FSDP"
    return [tensor.problem(message) for tensor in empty] if empty[1:] else []


def _value_problems(checkpoint: Checkpoint) -> list[Problem]:
    problems = []
    total = sum(tensor.size for tensors in checkpoint.shards.values() for tensor in tensors)
    with progress_bar("reading", total, leave=False, disable=None) as progress:
        for tensors in checkpoint.shards.values():
            for tensor, found in in_threads(_non_finite, tensors):
                problems += found
                progress.update(tensor.size)
    return problems


def _non_finite(tensor: Tensor) -> list[Problem]:
    dtype = "F8_E8M0" if tensor.dtype == "U8" and tensor.name.endswith("_scale_inv") else tensor.dtype
    try:
        counts = [floats.count_non_finite(piece, dtype) for piece in tensor.pieces()]
    except Damaged as damage:
        return list(damage.problems)
    totals = {"NaN": sum(nans for nans, _ in counts), "infinite": sum(infinities for _, infinities in counts)}
    found = " and ".join(f"{count:,} {kind}" for kind, count in totals.items() if count)
    return [tensor.problem(f"{found} among {tensor.elements:,} values")] if found else []
