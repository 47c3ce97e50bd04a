"""Decides whether an installed copy of a package is left alone, or a stand-in goes ahead of it.

A stand-in's name may also be that of Huawei's port, or of a user's own module (`apex` is an RL algorithm too). So a
copy gives way only if its source shows that it needs CUDA. The source is read, because importing a CUDA build can
succeed and then fail at its first kernel.
"""

from __future__ import annotations

import functools
import re
from importlib.machinery import ModuleSpec
from pathlib import Path

from npu_compat.core.installed import has_triton_ascend
from npu_compat.standins.table import StandIn

_ASCEND_SIGN = r"\btorch_npu\b|\btorch\.npu\b"


def may_work(row: StandIn, spec: ModuleSpec) -> bool:
    """Whether the installed copy is worth importing."""
    if row.video:
        return True
    if not row.cuda_sign:
        return False
    places = tuple(spec.submodule_search_locations or [spec.origin or ""])
    if not _mentions(places, row.cuda_sign):
        return True
    return _mentions(places, _ASCEND_SIGN) and (has_triton_ascend() or not row.is_triton)


@functools.cache
def _mentions(places: tuple[str, ...], pattern: str) -> bool:
    """Whether any Python file in these folders, or among these files, matches the pattern."""
    search = re.compile(pattern.encode()).search
    for place in map(Path, places):
        files = place.rglob("*.py") if place.is_dir() else [place]
        if any(file.is_file() and search(file.read_bytes()) for file in files):
            return True
    return False
