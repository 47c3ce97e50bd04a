"""Adds the cause and the remedy under the traceback of an uncaught Ascend error."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from npu_compat.core.edits import Edits

# Only the error's id is kept, since the error would keep its frames' tensors alive.
_last_explained: int | None = None


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """The exceptions that a traceback prints, in its order."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield from _chain(error.__cause__ if error.__suppress_context__ else error.__context__, seen)
    yield error
    if any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__):
        for member in error.exceptions:  # type: ignore[attr-defined]
            yield from _chain(member, seen)


def _described(error: BaseException) -> str:
    """The error as the end of a traceback, whose frame also names its module."""
    import linecache

    traceback, frame = error.__traceback__, ""
    while traceback is not None:
        code, module = traceback.tb_frame.f_code, traceback.tb_frame.f_globals.get("__name__")
        source = linecache.getline(code.co_filename, traceback.tb_lineno or 0)
        frame, traceback = f'File "{code.co_filename}", in module {module}\n{source}', traceback.tb_next
    return f"{frame}{type(error).__name__}: {error}"


def _explain(error: BaseException | None) -> None:
    # A failure to explain must not add a second traceback to the user's own.
    with contextlib.suppress(Exception):
        if not isinstance(error, Exception):
            return
        from npu_compat.diagnosis.errors.search import likely_causes

        for finding in likely_causes("\n".join(map(_described, _chain(error, set())))):
            sys.stderr.write(f"npu_compat: cause: {finding.cause}\nnpu_compat: remedy: {finding.remedy}\n")
        sys.stderr.flush()


def _explain_main_error(error: BaseException | None) -> None:
    global _last_explained
    _last_explained = id(error)
    _explain(error)


def _chain_hook(edits: Edits, owner: Any, after: Callable[..., None]) -> None:
    previous, is_on = owner.excepthook, True

    def excepthook(*arguments: Any) -> None:
        previous(*arguments)
        if is_on:
            after(*arguments)

    def withdraw() -> None:
        nonlocal is_on
        is_on = False
        # torch_npu and torch.distributed put hooks over ours, which have to stay.
        if owner.excepthook is excepthook:
            owner.excepthook = previous

    owner.excepthook = excepthook
    edits.on_undo(withdraw)


def _torch_npu_is_failing_to_import() -> bool:
    traceback = sys.exc_info()[2]
    while traceback and traceback.tb_frame.f_globals.get("__name__") != "torch_npu":
        traceback = traceback.tb_next
    return traceback is not None


def explain_uncaught_errors(edits: Edits) -> None:
    def at_exit() -> None:
        """For a program that replaced the hook without calling ours, as rich and typer do."""
        error = getattr(sys, "last_value", None)
        if id(error) != _last_explained and "_pytest" not in sys.modules:  # pytest leaves its last failure there.
            _explain(error)

    def withdraw() -> None:
        # A broken torch_npu switches the layer off, and that is the error most in need of explaining.
        if not _torch_npu_is_failing_to_import():
            atexit.unregister(at_exit)

    _chain_hook(edits, sys, lambda kind, error, traceback: _explain_main_error(error))
    _chain_hook(edits, threading, lambda failure: _explain(failure.exc_value))
    atexit.register(at_exit)
    edits.on_undo(withdraw)


def explain_errors_in_ipython(edits: Edits) -> None:
    """IPython and Jupyter print a cell's traceback themselves, without the hook."""

    def explaining(show: Callable[..., None]) -> Callable[..., None]:
        def showtraceback(*args: Any, **kwargs: Any) -> None:
            show(*args, **kwargs)
            _explain_main_error(getattr(sys, "last_value", None))  # IPython stores the error there for %debug.

        return showtraceback

    edits.wrap(sys.modules["IPython.core.interactiveshell"].InteractiveShell, "showtraceback", explaining)


def explain_errors_of_child_processes(edits: Edits) -> None:
    """multiprocessing prints a child's traceback itself, without the hook."""
    process = sys.modules["multiprocessing.process"].BaseProcess
    failures: list[Exception] = []

    def remembering(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def wrapper(self: Any) -> Any:
            try:
                return run(self)
            except Exception as error:
                failures[:] = [error]
                raise

        return wrapper

    def explaining(bootstrap: Callable[..., int]) -> Callable[..., int]:
        def wrapper(*args: Any, **kwargs: Any) -> int:
            failures.clear()
            status = bootstrap(*args, **kwargs)
            _explain(failures.pop() if failures else None)
            return status

        return wrapper

    edits.wrap(process, "run", remembering)
    edits.wrap(process, "_bootstrap", explaining)
