"""Teaches torch's tracer about the other patches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch._dynamo import trace_rules
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
)
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import PythonModuleVariable

from npu_compat.core import callers, routes
from npu_compat.core.edits import Edits
from npu_compat.patches.devices.names import Alias
from npu_compat.torch_internals.torch_private import WRAPPED_METHODS

# The emulator's kernels are among them, since a card's are not Python.
_WRAPPERS = callers.our_folders("patches/devices", "patches/operators", "torch_internals", "emulator")


def apply(edits: Edits) -> None:
    # Under a torch function mode, as in transformers' masks, dynamo meets our wrappers and what they hide.
    methods = trace_rules.get_tensor_method.__wrapped__
    edits.set(trace_rules, "get_tensor_method", functools.cache(lambda: methods().union(*WRAPPED_METHODS.items())))
    edits.wrap_with(trace_rules, "check_file", _skipping_our_wrappers)
    # Dynamo's rules name torch's functions and cache the objects, which may be the ones from before our patches.
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_dynamo/trace_rules.py#L3053
    trace_rules.clear_lru_cache()
    edits.on_undo(trace_rules.clear_lru_cache)
    folded: Any = torch_variables.constant_fold_functions
    # Compat: torch < 2.6. It has no table of functions whose results are guarded.
    guarded: Any = getattr(torch_variables, "constant_fold_functions_need_guards", {})
    constants: list[Any] = [torch.cuda.is_available, torch.cuda.device_count, torch.cuda.get_device_capability]
    constants += [torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_autocast_gpu_dtype]
    for function in constants:
        edits.set_item(TorchInGraphFunctionVariable._get_handlers(), function, _folding(function))
        edits.remove_item(folded, function)  # Dynamo's own folding comes first, and would ask as torch.
        if not trace_rules.is_callable_allowed(function):
            trace_rules._allowed_callable_ids.add(id(function))
            edits.on_undo(lambda function=function: trace_rules._allowed_callable_ids.remove(id(function)))  # type: ignore[misc]
    for table in (folded, guarded):
        edits.set_item(table, torch.cuda.current_device, None)
    # The fused kernels ask about the chip and give notices. Dynamo calls these once while tracing, with no graph break.
    for function in (torch_npu.npu.is_jit_compile_false, torch.amp.is_autocast_available, routes.fallback):
        edits.set(function, "_dynamo_marked_constant", True)
    edits.wrap_with(TensorVariable, "method_attr_is_cuda", _is_cuda)
    edits.wrap_with(VariableBuilder, "_wrap", _taking_an_alias_as_text)
    edits.wrap_with(PythonModuleVariable, "var_getattr", _module_getattr)
    edits.wrap_with(BuiltinVariable, "call_function", _naming_a_device)
    edits.wrap_with(ConstantVariable, "const_getattr", _const_getattr)


def _skipping_our_wrappers(original: Callable[..., Any], filename: str | None, is_inlined_call: bool = False) -> Any:
    """Where a function is left to run eagerly, dynamo would compile each wrapper that it calls as a graph."""
    if not is_inlined_call and filename is not None and filename.startswith(_WRAPPERS):
        return trace_rules.SkipResult(True, "it is a wrapper of npu_compat's")
    return original(filename, is_inlined_call)


def _folding(function: Callable[..., Any]) -> Callable[..., Any]:
    def handler(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        values = [value.as_python_constant() for value in args]
        named = {name: value.as_python_constant() for name, value in kwargs.items()}
        answer = callers.ask_as(tx.f_globals, "ask()", ask=functools.partial(function, *values, **named))
        return ConstantVariable.create(answer)

    return handler


def _is_cuda(original: Callable[..., Any], self: Any, tx: Any) -> Any:
    if self.device is None:
        return original(self, tx)
    return ConstantVariable.create(callers.ask_as(tx.f_globals, "device.type == 'cuda'", device=self.device))


def _taking_an_alias_as_text(original: Callable[..., Any], self: Any, value: Any) -> Any:
    """A program may keep `str(device)` or `device.type` and use it in compiled code. Dynamo needs a plain str."""
    if type(value) is not Alias:
        return original(self, value)
    self.install_guards(GuardBuilder.ID_MATCH)
    return ConstantVariable.create(value[:])


def _module_getattr(original: Callable[..., Any], self: Any, tx: Any, name: str) -> Any:
    if self.value is torch.version and name == "cuda":  # A guard would ask as torch, and get another answer.
        return ConstantVariable.create(callers.ask_as(tx.f_globals, "version.cuda", version=torch.version))
    return original(self, tx, name)


def _naming_a_device(original: Callable[..., Any], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if self.fn is str and len(args) == 1 and args[0].is_python_constant():
        device = args[0].as_python_constant()
        if isinstance(device, torch.device):
            return ConstantVariable.create(callers.ask_as(tx.f_globals, "str(device)[:]", device=device))
    return original(self, tx, args, kwargs)


def _const_getattr(original: Callable[..., Any], self: Any, tx: Any, name: str) -> Any:
    if name == "type" and isinstance(self.value, torch.device):
        return callers.ask_as(tx.f_globals, "device.type[:]", device=self.value)  # A constant must be a plain str.
    return original(self, tx, name)
