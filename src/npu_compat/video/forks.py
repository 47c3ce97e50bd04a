"""Keeps FFmpeg's objects in the process that made them."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import av

_State = TypeVar("_State")


def free_graph(owner: Any) -> None:
    """Let a filter graph that is finished with go at once, or the one inside a resampler or an encoder.

    In PyAV 18 it is in a cycle with its filters. Its buffers and threads would wait for the garbage collector, and a
    collection in a fork would hang on those threads.
    """
    for part in gc.get_referents(owner):
        if isinstance(part, av.AudioResampler | av.filter.Graph):
            free_graph(part)
        elif isinstance(owner, av.filter.Graph) and isinstance(part, list | dict):
            part.clear()


class OwnsThreads:
    """Holds FFmpeg objects that may have worker threads.

    A fork has the objects but not the threads, and freeing them there would wait for ever. So a fork never frees them.
    Nor does an exiting interpreter, which stops any thread that asks for the GIL to write a log.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    def release(self) -> None:
        """Free at once what would otherwise wait for the garbage collector."""

    # The defaults outlive this module's globals when the interpreter exits.
    def __del__(
        self,
        getpid: Callable[[], int] = os.getpid,
        is_exiting: Callable[[], bool] = sys.is_finalizing,
        keep: Any = ctypes.pythonapi.Py_IncRef,
        as_pointer: Any = ctypes.py_object,
    ) -> None:
        if self._pid != getpid() or is_exiting():
            keep(as_pointer(dict(vars(self))))
        else:
            self.release()


class PerProcess(Generic[_State]):
    """Decoding state for one thread at a time. It is made anew after a fork, a pickle or an error."""

    def __init__(self, state: _State | None = None) -> None:
        self._slot = (os.getpid(), threading.Lock())
        self._state = state

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()

    @contextlib.contextmanager
    def use(self, make: Callable[[], _State]) -> Iterator[_State]:
        if self._slot[0] != os.getpid():
            self._state, self._slot = None, (os.getpid(), threading.Lock())
        with self._slot[1]:
            state, self._state = self._state, None
            if state is None:
                state = make()
            yield state
            self._state = state
