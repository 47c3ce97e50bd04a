"""Carries out a conversion, one output shard at a time."""

from __future__ import annotations

import functools
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from npu_compat.checkpoint import encode, shard, w8a8
from npu_compat.checkpoint.destination import Destination, Finished, source_stamps
from npu_compat.checkpoint.errors import Refused
from npu_compat.checkpoint.folder import CONFIG
from npu_compat.checkpoint.plan import ConversionPlan, make_plan
from npu_compat.checkpoint.workers import in_threads, progress_bar


def convert(source: Path, destination_path: Path, target: str) -> dict[str, Any]:
    """Converts, or resumes doing so. The result is fit for ``json.dumps``."""
    plan = make_plan(source, target)
    destination = Destination(destination_path, plan)
    sizes = {name: sum(step.weight.tensor.size for step in steps) for name, steps in plan.shards.items()}
    stamps = {name: source_stamps(plan, name) for name in plan.shards}
    with destination.claimed():
        resumed = set(destination.finished)
        done = sum(sizes[name] for name in resumed)
        total = sum(sizes.values())
        with progress_bar(f"to {target}", total, initial=done, mininterval=1) as progress:
            for name in plan.shards:
                if name not in resumed:
                    _write_shard(plan, name, stamps[name], destination, progress)
        writers: dict[str, Callable[[Path], object]] = {
            **{file: functools.partial(shutil.copyfile, source / file) for file in plan.copied},
            **{file: functools.partial(Path.write_bytes, data=text) for file, text in plan.documents.items()},
        }
        was_complete = (destination_path / CONFIG).exists()
        for file, write in writers.items():
            if not (was_complete and (destination_path / file).exists()):  # The user may have edited it since.
                destination.add_file(file, write)

    worst = max(destination.finished.values(), key=lambda finished: finished.worst_error)
    counts = Counter(step.encode for steps in plan.shards.values() for step in steps)
    int8 = [
        step.weight.tensor.name for steps in plan.shards.values() for step in steps if step.encode is encode.as_int8
    ]
    return {
        "source": str(source),
        "destination": str(destination_path),
        "to": target,
        "shards": len(plan.shards),
        "resumed_shards": len(resumed),
        "bytes": sum(finished.size for finished in destination.finished.values()),
        "tensors": {
            "int8": counts[encode.as_int8],
            "bf16": counts[encode.as_bf16],
            "unchanged": counts[encode.unchanged],
        },
        "worst_relative_error": worst.worst_error,
        "worst_tensor": worst.worst_tensor if worst.worst_error else None,
        "copied": plan.copied,
        "not_copied": plan.not_copied,
        "notes": [w8a8.EXPERTS_NOTE] if w8a8.has_experts(int8) else [],
    }


def _write_shard(
    plan: ConversionPlan, name: str, stamps: dict[str, list[int]], destination: Destination, progress: Any
) -> None:
    contents: dict[str, shard.Content] = {}
    worst = (0.0, "")
    for step, encoded in in_threads(lambda step: step.encode(step.weight), plan.shards[name]):
        contents.update(encoded.contents)
        worst = max(worst, (encoded.error, step.weight.tensor.name))
        progress.update(step.weight.tensor.size)
    if source_stamps(plan, name) != stamps:
        raise Refused(f"the source changed while it was being read ({', '.join(stamps)})")
    destination.add_shard(name, lambda path: shard.write(path, contents), Finished(0, stamps, *worst))
