"""Keeps a process's report file up to date.

No signal handler is installed: a Python handler for SIGTERM would keep a rank alive while it waits in a collective.
The file is rewritten as the counts change instead, which also outlasts SIGKILL and a crash.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from npu_compat.core import hardware, routes
from npu_compat.core.edits import Edits
from npu_compat.diagnosis.report.files import Place

_INTERVAL_SECONDS = 0.5


class Recorder:
    def __init__(self, place: Place, report: Callable[[], dict[str, Any]]) -> None:
        self._place, self._report = place, report
        self._lock = threading.RLock()
        self._is_on = True
        self._patches: object = None
        self._written: dict[str, Any] | None = None
        self._has_complained = False
        self._card_came_with_fork = False

    def start(self, edits: Edits) -> None:
        atexit.register(self._finish)
        edits.on_undo(lambda: atexit.unregister(self._finish))
        edits.on_undo(self._finish)
        edits.wrap_with(os, "_exit", self._finishing_first)  # A forked child ends here, and runs no atexit.
        routes.LISTENERS.append(self._write_notice)
        edits.on_undo(lambda: routes.LISTENERS.remove(self._write_notice))
        # The lock keeps our thread out of the counters at the moment of a fork.
        os.register_at_fork(
            before=lambda: self._lock.acquire(),
            after_in_parent=lambda: self._lock.release(),
            after_in_child=self._enter_forked_child,
        )
        self._start_thread()

    def _finishing_first(self, exit_now: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            self._finish()
        finally:
            exit_now(*args, **kwargs)

    def _enter_forked_child(self) -> None:
        self._lock = threading.RLock()
        if self._is_on:
            routes.reset()  # The parent reports the counts so far.
            self._written, self._card_came_with_fork = None, hardware.card_has_started()
            self._place.enter_forked_child()
            self._start_thread()

    def _start_thread(self) -> None:
        def keep_writing() -> None:
            while self._is_on:
                time.sleep(_INTERVAL_SECONDS)
                self._write()

        threading.Thread(target=keep_writing, name="npu_compat report", daemon=True).start()

    def _write_notice(self, why: str) -> None:
        self._write()

    def _finish(self) -> None:
        self._write(finished=True)

    def _write(self, finished: bool = False) -> None:
        with self._lock:
            if not self._is_on:
                return
            self._is_on = not finished
            report = self._report()
            if report["active"] or self._patches is None:
                self._patches = report["patches"]
            report["patches"] = self._patches  # After deactivate(), what matters is what had been on.
            started = hardware.card_has_started() and not self._card_came_with_fork
            # "changed" is also said of variables, in launchers that never compute.
            computed = report["attention"] or any(entry["kind"] != "changed" for entry in report["fallbacks"])
            used_card = bool(started or computed or self._written)
            report["process"] = process = {
                "host": os.uname().nodename,
                "pid": os.getpid(),
                "rank": self._place.rank(),
                "used_card": used_card,
                "finished": finished,
            }
            if report == self._written or (self._place.is_stream and not finished):
                return
            if not used_card and not (finished and self._place.speaks_for_an_idle_run()):
                return
            try:
                self._place.write({**report, "process": {**process, "written": time.time()}})
                self._written = report
            except OSError as error:
                if not self._has_complained:
                    print(f"npu_compat: the run report could not be written: {error}", file=sys.stderr)
                self._has_complained = True
