"""Sees the operators that write to a tensor without counting a version: collectives, and the foreach copy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher, torch_private

_C: Any = torch._C
# It is given the arguments that a collective may write to, and a function that says whether the collective is done.
Observer = Callable[[list[Any], Callable[[], bool]], None]


def observe_collectives(edits: Edits, observer: Observer) -> None:
    """Calls `observer` after each collective has been issued, from Python or from C++."""
    import torch_npu

    library = dispatcher.library_until_undone(edits, "c10d")
    for name in _C._dispatch_get_all_op_names():
        # Each operator that receives ends in an underscore and writes to its first argument (c10d/Ops.cpp).
        if name.startswith("c10d::") and name.endswith("_"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            library.impl(
                operator,
                functools.partial(_kernel, observer, operator, _C.DispatchKey.BackendSelect),
                "BackendSelect",
                with_keyset=True,
            )
    # torch_npu's batch_isend_irecv and its uneven collectives call the group directly, past the dispatcher.
    group = torch_npu._C._distributed_c10d.ProcessGroupHCCL
    for name in dir(group):
        if name != "send" and "torch.Tensor" in (getattr(group, name).__doc__ or ""):
            edits.wrap(group, name, functools.partial(_method, observer))


def observe_foreach_copy(edits: Edits, observer: Observer) -> None:
    """torch leaves it to a foreach kernel to count versions, and the NPU's counts none."""
    operator, key = torch.ops.aten._foreach_copy_.default, _C.DispatchKey.ADInplaceOrView
    if not operator.has_kernel_for_dispatch_key(key):
        kernel = functools.partial(_kernel, observer, operator, key)
        dispatcher.library_until_undone(edits, "aten").impl(operator, kernel, key.name, with_keyset=True)


def _kernel(observer: Observer, operator: Any, key: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    result = operator.redispatch(keys & _C._dispatch_keyset_full_after(key), *args, **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    observer(torch_private.tree_leaves(args[0]), lambda: _is_done(work))
    return result


def _method(observer: Observer, original: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        work = original(*args, **kwargs)
        observer(torch_private.tree_leaves((args, kwargs)), lambda: _is_done(work))
        return work

    return method


def _is_done(work: Any) -> bool:
    """A blocking collective may return no work."""
    if isinstance(work, torch.ScriptObject):
        work = torch.distributed.Work.unbox(work)
    return not isinstance(work, torch.distributed.Work) or work.is_completed()
