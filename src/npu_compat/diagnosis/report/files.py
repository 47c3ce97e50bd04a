"""Gives each process of a run a report file of its own."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import sys
import time
from typing import Any

from npu_compat.core.settings import REPORT_FILE

# This holds the time when the run began, then "child" below the run's first process. Users do not set it.
_RUN_VARIABLE = "_NPU_COMPAT_REPORT_RUN"
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def is_stream(path: str) -> bool:
    """/dev/stderr or a pipe: it takes each report once, and has no folder for more files."""
    return path.startswith(("/dev/std", "/dev/fd/", "/proc/")) or (os.path.exists(path) and not os.path.isfile(path))


def checked(path: str) -> str:
    path = os.path.expanduser(path)
    if os.path.isdir(path) or path.endswith(os.sep):
        raise ValueError(f"the report needs a file name, but {path} is a folder")
    path = os.path.abspath(path)
    if is_stream(path) and os.access(path, os.W_OK):
        return path
    trial = _beside(os.path.realpath(path), f"{os.uname().nodename}-{os.getpid()}")
    try:
        if os.path.exists(path):
            open(path, "a").close()
        open(trial, "w").close()
        os.remove(trial)
    except OSError as error:
        raise ValueError(f"cannot write the report to {path}: {error.strerror}") from None
    return path


def _beside(path: str, ending: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{ending}")


def variables_for_run(path: str) -> dict[str, str]:
    """The variables that make a command and all it starts one run. Raises ValueError if `path` cannot be written."""
    return {REPORT_FILE: checked(path), _RUN_VARIABLE: repr(time.time())}


def current_rank() -> int | None:
    """This process's rank, in a job of several."""
    distributed = sys.modules.get("torch.distributed")
    with contextlib.suppress(Exception):  # Another thread may be importing it, or taking the group down.
        if distributed is not None and distributed.is_initialized() and distributed.get_world_size() > 1:
            return int(distributed.get_rank())
    given = ((os.environ.get(rank, ""), os.environ.get(size, "")) for rank, size in _LAUNCHERS)
    return next((int(rank) for rank, size in given if rank.isdecimal() and size.isdecimal() and int(size) > 1), None)


class Place:
    """Where this process writes: FILE, or else with its rank, or its host and pid, before the extension."""

    def __init__(self, path: str) -> None:
        self._requested = checked(path)
        self.is_stream = is_stream(self._requested)
        began, _, child = os.environ.get(_RUN_VARIABLE, "").partition(" ")
        self._began = float(began) if began else time.time()
        self._is_child = bool(child) or "RAY_RAYLET_PID" in os.environ
        self._rank = current_rank()
        self._claimed: tuple[int | None, str] | None = None

    def variables_for_children(self) -> dict[str, str]:
        return {REPORT_FILE: self._requested, _RUN_VARIABLE: f"{self._began!r} child"}

    def enter_forked_child(self) -> None:
        self._is_child, self._claimed = True, None

    def rank(self) -> int | None:
        """The rank is remembered, since a script often ends by destroying its process group."""
        if (rank := current_rank()) is not None:
            self._rank = rank
        return self._rank

    def speaks_for_an_idle_run(self) -> bool:
        """Whether to write though no card was used, so that an earlier run's report is not taken for this one's."""
        stem, extension = map(glob.escape, os.path.splitext(self._requested))
        reports = [] if self.is_stream else [self._requested, *glob.glob(f"{stem}.*{extension}")]
        return not self._is_child and not any(map(self._is_taken, reports))

    def _is_taken(self, path: str) -> bool:
        """Whether a process of this run, or one that is still running, wrote it. An earlier run's report may go."""
        try:
            with open(path, encoding="utf-8") as file:
                writer = json.load(file)["process"]
            is_here = writer["host"] == os.uname().nodename
            is_running = is_here and not writer["finished"] and os.path.exists(f"/proc/{writer['pid']}")
            return bool(writer["used_card"] and writer["written"] >= self._began) or is_running
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def _name(self, *parts: str) -> str:
        stem, extension = os.path.splitext(self._requested)
        return ".".join([stem, *parts]) + extension

    def write(self, report: dict[str, Any]) -> None:
        text = json.dumps(report, indent=2) + "\n"
        if self.is_stream:
            with open(self._requested, "a", encoding="utf-8") as stream:
                stream.write(text)
        elif self._claimed and self._claimed[0] == self._rank:
            replace(self._claimed[1], text)
        else:
            before, self._claimed = self._claimed, (self._rank, self._write_first(text))
            if before:  # The process has learnt its rank since it last wrote.
                os.remove(before[1])

    def _write_first(self, text: str) -> str:
        parts = [] if self._rank is None else [f"rank{self._rank}"]
        plain = self._name(*parts)
        lock = _beside(plain, "lock")
        # Nobody waits for the lock: a process that meets it takes a longer name.
        if parts or not self._is_child:
            with contextlib.suppress(FileExistsError), open(lock, "x"):
                try:
                    if not self._is_taken(plain):
                        return replace(plain, text)
                finally:
                    os.remove(lock)
        own = f"{os.uname().nodename}-{os.getpid()}"
        while self._is_taken(self._name(*parts, own)):  # Containers share host names and pids.
            own += "+"
        return replace(self._name(*parts, own), text)


def replace(path: str, text: str) -> str:
    """A reader sees the old report or the new, even if this process is killed part-way."""
    target = os.path.realpath(path)
    draft = _beside(target, f"{os.uname().nodename}-{os.getpid()}")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
    return path
