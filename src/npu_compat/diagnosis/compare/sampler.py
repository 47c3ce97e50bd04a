"""Chooses the operator calls to compare, and keeps the comparison out of the job's way."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from npu_compat.core import callers
from npu_compat.core.edits import Edits
from npu_compat.diagnosis.compare import reference
from npu_compat.diagnosis.compare.results import Results
from npu_compat.torch_internals.observers import CallObserver, OperatorCall
from npu_compat.torch_internals.torch_private import tree_leaves

_CALLS_OF_EACH_KIND = 3


class Sampler:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._seen: Counter[Any] = Counter()
        self._is_on = True

    def start(self, edits: Edits) -> None:
        entered = contextlib.ExitStack()
        entered.enter_context(CallObserver(self._run))
        owner = threading.current_thread()

        def stop() -> None:
            self._is_on = False
            self._results.write()
            atexit.unregister(stop)
            if threading.current_thread() is owner:
                entered.close()

        atexit.register(stop)
        edits.on_undo(stop)
        edits.wrap(threading.Thread, "start", self._observing_the_thread)

    def _observing_the_thread(self, start: Callable[[threading.Thread], None]) -> Callable[..., None]:
        """A dispatch mode belongs to one thread. Autograd's threads inherit it, and Python's do not."""

        def wrapper(thread: Any) -> None:
            run = thread.run

            def observed_run() -> None:
                del thread.run
                with CallObserver(self._run):
                    run()

            thread.run = observed_run
            start(thread)

        return wrapper

    def _run(self, call: OperatorCall) -> Any:
        if not (self._is_on and self._is_due(call)):
            return call.run()
        inputs = None
        with self._naming_a_failure(call):
            inputs = reference.host_inputs(call)
        result = call.run()
        if inputs is not None:
            with self._naming_a_failure(call):
                difference = reference.compare(call, result, inputs)
                self._results.add_compared(difference and {**_place(call, inputs), **difference._asdict()})
        return result

    @contextlib.contextmanager
    def _naming_a_failure(self, call: OperatorCall) -> Iterator[None]:
        """Nothing that goes wrong in a comparison may stop the job."""
        try:
            yield
        except reference.NotComparable as reason:
            self._results.add_not_compared(call.operator.name(), str(reason))
        except Exception as error:
            self._results.add_not_compared(call.operator.name(), f"the comparison raised {type(error).__name__}")

    def _is_due(self, call: OperatorCall) -> bool:
        """Whether the call computes on a card, and is among the first with its operator, dtypes and shapes."""
        values = tree_leaves(call.arguments)
        if not any(map(reference.is_on_card, values)) or not reference.computes(call.operator):
            return False
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        kind = (call.operator, *((tensor.dtype, tensor.is_nested or tensor.shape) for tensor in tensors))
        self._seen[kind] += 1
        return self._seen[kind] <= _CALLS_OF_EACH_KIND


def _place(call: OperatorCall, inputs: OperatorCall) -> dict[str, Any]:
    # The backward pass runs in a thread of autograd's, while the user's code waits in backward() in the main thread.
    in_autograd = isinstance(threading.current_thread(), threading._DummyThread)
    file, line = callers.user_line(sys._current_frames()[threading.main_thread().ident or 0] if in_autograd else None)
    tensors = [value for value in tree_leaves(inputs.arguments) if isinstance(value, torch.Tensor)]
    shapes = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors]
    shown = ", ".join(shapes[:8] + ["..."] * (len(shapes) > 8)) or "no tensor"
    return {"operator": call.operator.name(), "file": file, "line": line, "inputs": shown}
