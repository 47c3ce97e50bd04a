"""Chooses the operator calls to compare, and keeps the comparison out of the job's way."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import callers
from npu_compat.core.edits import Edits
from npu_compat.diagnosis.compare import reference
from npu_compat.diagnosis.compare.results import Results
from npu_compat.torch_internals import trial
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
        edits.wrap_with(threading.Thread, "start", self._observing_the_thread)

    def _observing_the_thread(self, start: Callable[[threading.Thread], None], thread: Any) -> None:
        """A dispatch mode belongs to one thread. Autograd's threads inherit it, and Python's do not."""
        run = thread.run

        def observed_run() -> None:
            del thread.run
            with CallObserver(self._run):
                run()

        thread.run = observed_run
        start(thread)

    def _run(self, call: OperatorCall) -> Any:
        if not (self._is_on and self._is_due(call)):
            return call.run()
        inputs = self._try(call, lambda: reference.host_inputs(call))
        result = call.run()
        if inputs is not None:
            self._try(call, lambda: self._compare(call, result, inputs))
        return result

    def _compare(self, call: OperatorCall, result: Any, inputs: OperatorCall) -> None:
        difference = reference.compare(call, result, inputs)
        self._results.add_compared(difference and {**_place(call, inputs), **difference._asdict()})

    def _try(self, call: OperatorCall, step: Callable[[], Any]) -> Any:
        """A comparison that fails must not stop the job, and an error of the job's own operators must."""
        first = next(filter(reference.is_on_card, tree_leaves(call.arguments)))
        try:
            with trial.on(getattr(first, "device", first)):
                return step()
        except trial.RefusedError as refusal:
            cause = refusal.__cause__
            if cause is None:
                reason = "inside a captured graph"
            elif isinstance(cause, reference.NotComparable):
                reason = str(cause)
            else:
                reason = f"the comparison raised {type(cause).__name__}"
        self._results.add_not_compared(call.operator.name(), reason)
        return None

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
