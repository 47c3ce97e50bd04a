"""Runs a command as if it had replaced this process, yet gets control back to clean up."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_KERNEL = 0x80
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# What a leftover process is sent, and how many seconds it then has. Helpers such as Python's resource tracker
# end by themselves.
_ESCALATION = ((0, 1.0), (signal.SIGTERM, 5.0), (signal.SIGKILL, 5.0))


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Inside, a signal cannot cut the clean-up short: it waits for `supervise` to pass it on, or for the end."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def supervise(command: Sequence[str], environment: Mapping[str, str], end_leftovers: bool = True) -> int:
    """Run the command to its end, then end whatever it left running. The result is negative for a signal."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    awaited = {*_PASSED_ON, signal.SIGCHLD}

    def prepare_child() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, awaited)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, children would leave no status.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare_child)
        while (status := _reap().get(child.pid)) is None:
            received = signal.sigwaitinfo(awaited)
            # The terminal sends Ctrl-C to the child as well, and a second one would interrupt its clean-up.
            from_keyboard = received.si_code == _SENT_BY_KERNEL and received.si_signo != signal.SIGHUP
            if received.si_signo != signal.SIGCHLD and not from_keyboard:
                os.kill(child.pid, received.si_signo)
        child.returncode = status
        if end_leftovers:
            _end_leftovers()
        while signal.sigtimedwait(awaited, 0):  # These were meant for the command.
            pass
        return status
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def end_like(status: int) -> int:
    """The exit status to return. If the command died of a signal, this process dies of the same."""
    if status >= 0:
        return status
    sys.stderr.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the command's core file.
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status


def _reap() -> dict[int, int]:
    """The statuses of the children that have ended, adopted ones too."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def _children() -> set[int]:
    _reap()
    children = set()
    for facts in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(facts.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(facts.parent.name))
    return children


def _end_leftovers() -> None:
    for number, seconds in _ESCALATION:
        told: set[int] = set()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if not (children := _children()):
                return
            for pid in children - told:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            told |= children
            time.sleep(0.02)
