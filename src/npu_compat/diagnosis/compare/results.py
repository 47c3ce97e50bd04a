"""The one JSON file that all processes of a compared job add to, and its summary."""

from __future__ import annotations

import fcntl
import json
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from typing import Any

from npu_compat.core.settings import COMPARE_FILE
from npu_compat.diagnosis.report import files

_VERSION = 1
_SECONDS_BETWEEN_WRITES = 1.0


def variables_for_run(path: str) -> dict[str, str]:
    """Empties the file, and returns the variables that have a job fill it. Raises ValueError for an unfit path."""
    path = files.checked(path)
    if files.is_stream(path):
        raise ValueError(f"--compare needs a regular file, which the job's processes read and add to, not {path}")
    files.replace(path, _text({"version": _VERSION, "compared": 0, "mismatches": [], "not_compared": []}))
    return {COMPARE_FILE: path}


def _text(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2) + "\n"


def _describe(mismatch: dict[str, Any]) -> str:
    return "{operator} at {file}:{line}: {difference}, for {inputs}".format(**mismatch)


def summary(path: str) -> list[str]:
    with open(path, encoding="utf-8") as file:
        document = json.load(file)
    compared, mismatches = document["compared"], document["mismatches"]
    if not compared:
        lines = ["no operator call was compared with the CPU, so this run shows nothing about the card"]
    else:
        places = f"{len(mismatches)} place{'s' * (len(mismatches) > 1)}"
        verdict = f"these differ beyond rounding, in {places}:" if mismatches else "none differs beyond rounding"
        lines = [f"{compared} operator calls were compared with the CPU, and {verdict}"]
    lines += [f"  {_describe(mismatch)}" for mismatch in mismatches]
    by_reason = defaultdict(list)
    for entry in document["not_compared"]:
        by_reason[entry["reason"]].append(entry["operator"])
    return lines + [f"not compared ({reason}): {', '.join(names)}" for reason, names in by_reason.items()]


class Results:
    """What this process has found since it last wrote. A finding is written at once, since the job may be killed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._has_complained = False
        self._named: set[tuple[str, str]] = set()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._compared = 0
        self._not_compared: Counter[tuple[str, str]] = Counter()
        self._written = 0.0

    def add_compared(self, mismatch: dict[str, Any] | None) -> None:
        with self._lock:
            self._compared += 1
            if mismatch or time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
                self.write(mismatch)

    def add_not_compared(self, operator: str, reason: str) -> None:
        with self._lock:
            self._not_compared[operator, reason] += 1
            if (operator, reason) not in self._named:
                self._named.add((operator, reason))
                self.write()

    def write(self, mismatch: dict[str, Any] | None = None) -> None:
        with self._lock:
            if not (self._compared or self._not_compared):
                return
            try:
                with open(self._path, "r+", encoding="utf-8") as file:
                    fcntl.lockf(file, fcntl.LOCK_EX)
                    document = json.load(file)
                    self._add_to(document, mismatch)
                    file.seek(0)
                    file.write(_text(document))
                    file.truncate()
            except (OSError, ValueError) as error:
                if mismatch:
                    print(f"npu_compat: differs from the CPU: {_describe(mismatch)}", file=sys.stderr)
                if not self._has_complained:
                    print(f"npu_compat: the comparison could not be written to {self._path}: {error}", file=sys.stderr)
                self._has_complained = True
            self._compared, self._written = 0, time.monotonic()
            self._not_compared.clear()

    def _add_to(self, document: dict[str, Any], mismatch: dict[str, Any] | None) -> None:
        document["compared"] += self._compared
        for (operator, reason), calls in self._not_compared.items():
            _entry(document["not_compared"], operator=operator, reason=reason)["calls"] += calls
        if mismatch:
            entry = _entry(document["mismatches"], **{key: mismatch[key] for key in ("operator", "file", "line")})
            entry["calls"] += 1
            if entry["calls"] == 1:
                entry.update(mismatch, ranks=[])
                print(f"npu_compat: differs from the CPU: {_describe(mismatch)}", file=sys.stderr)
            entry["ranks"] = sorted({*entry["ranks"], files.current_rank() or 0})


def _entry(entries: list[dict[str, Any]], **fields: Any) -> dict[str, Any]:
    """The entry that has these fields. It is added if there is none."""
    for entry in entries:
        if fields.items() <= entry.items():
            return entry
    entries.append({**fields, "calls": 0})
    return entries[-1]
