"""The folder that a conversion writes: what it may hold, who may write it, and what is already done.

A file is written in a staging folder and renamed into place once it is on the disk. config.json comes last, so
nothing loads the folder before it is complete.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npu_compat.checkpoint.errors import Refused
from npu_compat.checkpoint.folder import CONFIG, STAGING
from npu_compat.checkpoint.plan import ConversionPlan

RECORD = ".npu-compat-conversion.json"
_RECORD_VERSION = 1
_LOCK = "lock"
_HEADER_BYTES = 250  # An upper bound on a tensor's entry in a header, without its name.
_SPARE_BYTES = 1 << 20


class Finished(NamedTuple):
    """The record of one written shard."""

    size: int
    sources: dict[str, list[int]]  # The size and modification time of each file that it was made from.
    worst_error: float
    worst_tensor: str


def source_stamps(plan: ConversionPlan, shard: str) -> dict[str, list[int]]:
    steps = plan.shards[shard]
    paths = {part.file: part.path for step in steps for part in (step.weight.tensor, step.weight.scale) if part}
    return {file: [(status := path.stat()).st_size, status.st_mtime_ns] for file, path in sorted(paths.items())}


class Destination:
    def __init__(self, path: Path, plan: ConversionPlan) -> None:
        self.path, self._plan, self._fingerprint = path, plan, plan.fingerprint()
        self._staging = path / STAGING
        self.finished: dict[str, Finished] = {}

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Refuses before anything is written, or holds the folder against other runs."""
        self._check()
        self._staging.mkdir(parents=True, exist_ok=True)
        with open(self._staging / _LOCK, "w") as lock:
            self._take(lock.fileno())
            try:
                self._check()  # Another run may have come and gone since the first look.
                self._clear_staging()
                if self.finished.keys() != self._plan.shards.keys():
                    (self.path / CONFIG).unlink(missing_ok=True)
                self._save_record()
                yield
            finally:
                self._clear_staging()
            (self._staging / _LOCK).unlink()
        with contextlib.suppress(OSError):  # A new run may already be using the staging folder.
            self._staging.rmdir()

    def add_file(self, name: str, write: Callable[[Path], object]) -> None:
        self._publish(self._stage(write), name)

    def add_shard(self, name: str, write: Callable[[Path], object], finished: Finished) -> None:
        staged = self._stage(write)
        # The record is saved before the shard, since a listed shard that is absent is simply written again.
        (self.path / name).unlink(missing_ok=True)
        self.finished[name] = finished._replace(size=staged.stat().st_size)
        self._save_record()
        self._publish(staged, name)

    def _take(self, lock: int) -> None:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK):  # Some cluster file systems have no locks.
                return
            is_ours = False
        else:
            is_ours = os.fstat(lock).st_nlink > 0  # The run that held the lock may have deleted its file.
        if not is_ours:
            raise Refused(f"another conversion is writing to {self.path}")

    def _check(self) -> None:
        plan, path = self._plan, self.path
        if path.resolve().is_relative_to(plan.source.resolve()):
            raise Refused(f"the destination {path} is the source or lies inside it, and the source is never changed")
        if os.path.lexists(path) and not path.is_dir():
            raise Refused(f"the destination {path} is not a folder")
        present = set(os.listdir(path)) if path.is_dir() else set()
        ours = {STAGING, "lost+found"}
        if RECORD in present:
            self.finished = self._read_record()
            ours |= {RECORD, *plan.shards, *plan.documents, *(Path(file).parts[0] for file in plan.copied)}
        if others := sorted(present - ours):
            shown = ", ".join(others[:3]) + (", ..." if others[3:] else "")
            raise Refused(f"the destination {path} holds other files ({shown}): choose a new or empty folder")
        self._check_space()

    def _read_record(self) -> dict[str, Finished]:
        def refuse(why: str) -> Refused:
            return Refused(f"{self.path} holds {why}: choose another destination, or delete that one")

        try:
            record = json.loads((self.path / RECORD).read_bytes())
            if record["version"] != _RECORD_VERSION:
                raise refuse("a conversion by another version of npu-compat")
            target, fingerprint = record["to"], record["plan"]
            finished = {name: Finished(**entry) for name, entry in record["shards"].items()}
        except Refused:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise refuse(f"a conversion whose {RECORD} cannot be read") from error
        if target != self._plan.target:
            raise refuse(f"a conversion to {target}, not to {self._plan.target}")
        if fingerprint != self._fingerprint or not finished.keys() <= self._plan.shards.keys():
            raise refuse("a conversion of another source, or of this one before it changed")
        # A source file that no finished shard was made from may have changed: that is how a bad one is replaced.
        for name, entry in finished.items():
            for file, stamp in source_stamps(self._plan, name).items():
                if entry.sources.get(file) != stamp:
                    raise refuse(f"a conversion of another source, or of this one before {file} changed")
        return {
            name: entry
            for name, entry in finished.items()
            if (self.path / name).is_file() and (self.path / name).stat().st_size == entry.size
        }

    def _check_space(self) -> None:
        plan = self._plan
        needed = _SPARE_BYTES + sum(map(len, plan.documents.values()))
        needed += sum((plan.source / file).stat().st_size for file in plan.copied)
        for shard, steps in plan.shards.items():
            if shard not in self.finished:
                needed += sum(
                    _HEADER_BYTES + len(name) + n for step in steps for name, n in step.output_sizes().items()
                )
        resolved = self.path.resolve()
        free = shutil.disk_usage(next(each for each in (resolved, *resolved.parents) if each.exists())).free
        with contextlib.suppress(FileNotFoundError):  # A killed run's partial files are about to be deleted.
            free += sum(file.stat().st_size for file in self._staging.iterdir())
        if needed > free:
            raise Refused(f"too little disk space for {self.path}: {needed:,} bytes are needed, and {free:,} are free")

    def _clear_staging(self) -> None:
        for file in self._staging.iterdir():
            if file.name != _LOCK:
                file.unlink()

    def _save_record(self) -> None:
        record: dict[str, Any] = {"version": _RECORD_VERSION, "to": self._plan.target, "plan": self._fingerprint}
        record["shards"] = {name: entry._asdict() for name, entry in sorted(self.finished.items())}
        self._publish(self._stage(lambda path: path.write_text(json.dumps(record)), "record"), RECORD)

    def _stage(self, write: Callable[[Path], object], role: str = "file") -> Path:
        staged = self._staging / f"{role}.partial"
        write(staged)
        # safetensors makes its files private, where the lock has the mode that the user's umask asks for.
        with contextlib.suppress(OSError):
            shutil.copymode(self._staging / _LOCK, staged)
        _sync(staged)
        return staged

    def _publish(self, staged: Path, name: str) -> None:
        final = self.path / name
        final.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(final)
        with contextlib.suppress(OSError):  # Not every file system syncs folders.
            _sync(final.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
