"""The folder that keeps what the emulator builds and downloads."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from npu_compat.emulator.errors import EmulatorError
from npu_compat.emulator.guest.packages import CACHE_VARIABLE


def folder(environment: Mapping[str, str]) -> Path:
    if inherited := environment.get(CACHE_VARIABLE):  # A session inside a session.
        return Path(inherited)
    base = environment.get("XDG_CACHE_HOME") or Path(environment.get("HOME") or Path.home(), ".cache")
    return Path(os.path.abspath(base), "npu-compat", "emulator")


def fill_once(entry: Path, fill: Callable[[Path], None]) -> None:
    """Make the folder `entry` unless it exists. It appears whole or not at all, however many processes ask."""
    if entry.exists():
        return
    draft = entry.with_name(f"{entry.name}.draft")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with open(entry.parent / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if entry.exists():
                return
            shutil.rmtree(draft, ignore_errors=True)  # Left by a process that was killed.
            draft.mkdir()
            try:
                fill(draft)
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise EmulatorError(f"cannot write the emulator's cache ({error}). XDG_CACHE_HOME moves it.") from error
