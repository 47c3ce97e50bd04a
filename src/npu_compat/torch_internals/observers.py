"""Two ways to see the operators that a job calls without changing them. Both need the dispatcher's private parts."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, registry

_C: Any = torch._C
_GENERIC_KERNELS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


class OperatorCall(NamedTuple):
    operator: Any
    arguments: dict[str, Any]  # By name, in the schema's order. Those left at their default are absent.

    def run(self) -> Any:
        keywords = {argument.name for argument in self.operator._schema.arguments if argument.kwarg_only}
        positional = [value for name, value in self.arguments.items() if name not in keywords]
        return self.operator(*positional, **{name: self.arguments[name] for name in keywords & set(self.arguments)})

    def written(self) -> list[Any]:
        """The arguments that the operator writes to."""
        aliases = {argument.name: argument.alias_info for argument in self.operator._schema.arguments}
        return [value for name, value in self.arguments.items() if aliases[name] and aliases[name].is_write]

    def result_names(self) -> list[str]:
        return [result.name for result in self.operator._schema.returns]


class CallObserver(TorchDispatchMode):
    """While entered, it hands this thread's operator calls, and those of their backward pass, to `run`."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[OperatorCall], Any]) -> None:
        super().__init__()
        # torch would import this in the middle of the job's first operator, which may itself be part of an import.
        importlib.import_module("torch._dynamo")
        self._run = run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """torch.compile works as usual, and the operators of its graphs are seen when they run."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The modes below this one are torch's own, such as fake tensors, and nothing is computed under them.
        if _C._len_torch_dispatch_stack() or not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **kwargs or {})
        if any(kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl for kind in types):
            # A subclass such as DTensor goes first, and its calls on plain tensors come back here.
            return NotImplemented
        names = dispatcher.argument_names(operator)
        return self._run(OperatorCall(operator, dict(zip(names, args, strict=False), **kwargs or {})))


class FallbackObserver:
    """Tells `listener` the name of each operator that is called on the card, but has a kernel only for the CPU.

    It stands at the BackendSelect key, just before the device's, so that a library can still add an NPU kernel.
    """

    def __init__(self, edits: Edits, listener: Callable[[str], None]) -> None:
        self._edits, self._listener = edits, listener
        self._known: set[str] = set()

    def watch_new_operators(self) -> None:
        new = set(_C._dispatch_get_registrations_for_dispatch_key("CPU")) - self._known
        self._known |= new
        for name in filter(falls_back, new):
            handler = functools.partial(self._count, name)
            with contextlib.suppress(registry.OccupiedError):  # A factory has torch's own kernel at that key.
                registry.wrap_key(self._edits, dispatcher.find(name), registry.BACKEND_SELECT, handler)

    def _count(self, name: str, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = proceed(*args, **kwargs)
        if falls_back(name):
            self._listener(name)
        return result


def falls_back(name: str) -> bool:
    """Whether torch_npu runs this operator, which has a CPU kernel, on the CPU."""
    if not _C._dispatch_has_kernel(name) or any(dispatcher.has_kernel(name, key) for key in _GENERIC_KERNELS):
        return False
    return not registry.has_kernel(name, registry.NPU)
