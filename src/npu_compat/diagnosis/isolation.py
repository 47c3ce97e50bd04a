"""Runs a module's main() in a process of its own, and keeps what it said before it failed, hung or crashed."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

POLL_SECONDS = 0.03
_OUTPUT_KEPT = 1 << 16
_PR_SET_PDEATHSIG = 1
# Not -m, which would import a deepspeed.py from the current folder even where the parent would not.
_START = (
    "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; "
    "import importlib; importlib.import_module(sys.argv.pop(1)).main()"
)

Message = dict[str, Any]


class Child:
    """The parent's side. Files stand in for pipes, so that no child can block on a parent that is not reading."""

    def __init__(self, module: str, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self._messages, self._output = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._read_up_to = 0
        self.last_heard = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, sys.path[0], module, str(self._messages.fileno()), *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[self._messages.fileno()],
            start_new_session=True,
        )

    def new_messages(self) -> list[Message]:
        descriptor = self._messages.fileno()
        unread = os.pread(descriptor, os.fstat(descriptor).st_size - self._read_up_to, self._read_up_to)
        whole = unread[: unread.rfind(b"\n") + 1]
        if whole:
            self._read_up_to += len(whole)
            self.last_heard = time.monotonic()
        return [json.loads(line) for line in whole.splitlines()]

    def ending(self) -> str | None:
        """How it ended, in words. None while it runs."""
        status = self._process.poll()
        if status is None or status >= 0:
            return None if status is None else f"exited with status {status}"
        try:
            return f"was killed by {signal.Signals(-status).name}"
        except ValueError:
            return f"was killed by signal {-status}"

    def output(self) -> str:
        """The end of what it printed."""
        descriptor = self._output.fileno()
        start = max(os.fstat(descriptor).st_size - _OUTPUT_KEPT, 0)
        return os.pread(descriptor, _OUTPUT_KEPT, start).decode(errors="replace")

    def close(self) -> None:
        """End it, with all that it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in the driver, it cannot even be killed.
            self._process.wait(5)
        self._messages.close()
        self._output.close()


def connect_to_parent() -> tuple[Callable[[Message], None], list[str]]:
    """The child's side: a function that sends a message, and the arguments."""
    descriptor = int(sys.argv[1])
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an answer here, and a core would be gigabytes.
    with contextlib.suppress(OSError, AttributeError):  # In its own session it misses the signals that end the parent.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def send(message: Message) -> None:
        os.write(descriptor, json.dumps(message).encode() + b"\n")

    return send, sys.argv[2:]


def described(error: BaseException) -> str:
    """An error with its causes, the first cause first."""
    chain: list[BaseException] = [error]
    while (cause := chain[0].__cause__) is not None and cause not in chain:
        chain.insert(0, cause)
    return "\n".join(f"{type(link).__name__}: {link}".strip() for link in chain)
