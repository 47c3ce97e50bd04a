"""Reads a checkpoint's JSON files, within limits of size and nesting."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from npu_compat.checkpoint.errors import Damaged, Problem, Refused

MAX_CONFIG_BYTES = 16_000_000
MAX_INDEX_BYTES = 100_000_000  # This is safetensors' limit for a header. It also applies to a tokenizer's vocabulary.
MAX_NESTING = 64  # Configs are copied and written recursively, here and in transformers.


class JsonFile(NamedTuple):
    content: dict[str, Any]
    encoding_problem: Problem | None  # Set for a file that we can read, but transformers cannot.


def read(path: Path, max_bytes: int, object_pairs_hook: Callable[[Any], Any] | None = None) -> JsonFile:
    """Raises Damaged for a file that holds no JSON object, and Refused for one beyond the limits."""

    def problem(message: str) -> Problem:
        return Problem(path.name, None, message)

    if not path.is_file():
        raise Damaged(problem("this is not a regular file" if path.exists() else "the file is missing"))
    if (size := path.stat().st_size) > max_bytes:
        raise Refused(f"{path} has {size:,} bytes, and the limit for this file is {max_bytes:,}")
    data = path.read_bytes()
    if data.startswith(b"version "):
        raise Damaged(problem("this is a Git LFS pointer, not the file: run `git lfs pull`"))
    too_deep = Refused(f"{path} is nested more than {MAX_NESTING} levels deep, which is the limit")
    try:
        content = json.loads(data, object_pairs_hook=object_pairs_hook)
    except Damaged:
        raise
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise Damaged(problem(f"this is not UTF-8 (see byte {error.start:,}): save it as UTF-8")) from error
    except ValueError as error:
        raise Damaged(problem(f"this is not valid JSON ({error})")) from error
    if not isinstance(content, dict):
        raise Damaged(problem("this is not a JSON object"))
    if _is_too_deep(content):
        raise too_deep
    if (encoding := json.detect_encoding(data)) == "utf-8":
        return JsonFile(content, None)
    cause = "starts with a byte-order mark" if encoding == "utf-8-sig" else f"is {encoding.upper()}"
    remedy = "save it as UTF-8 without a byte-order mark"
    return JsonFile(content, problem(f"transformers cannot read a file that {cause}: {remedy}"))


def _is_too_deep(content: dict[str, Any]) -> bool:
    level: list[Any] = [content]
    for _ in range(MAX_NESTING):
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in values if isinstance(value, dict | list)]
    return bool(level)
