"""The one place where the layer registers kernels with torch's dispatcher.

The dispatcher keeps one kernel for each operator and dispatch key, so a second registration silently hides the first.
Here each such pair is a slot, which is registered once and holds a chain. A call on the NPU passes through it so:

    the newest handler -> older handlers -> our own kernel, if a patch added one, or else the kernel that was there

Patches may be applied and undone in any order. An empty slot is withdrawn, which brings the former kernel back.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from npu_compat.core.edits import Edits
from npu_compat.core.table import Lost
from npu_compat.torch_internals import dispatcher

Kernel = Callable[..., Any]

NPU, AUTOGRAD, AUTOCAST = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"
BACKEND_SELECT = "BackendSelect"
"""The last key before the device's own. Every device passes it, and only factories have a kernel there."""

_C: Any = torch._C
_COMPOSITE = "CompositeImplicitAutograd"
_NUMBERS = (int, float, complex, bool)
# Compat: torch < 2.9. It lacks get_kernel, so a kernel that has been replaced cannot be called.
CAN_CALL_A_REPLACED_KERNEL = hasattr(torch.library, "get_kernel")


class OccupiedError(Lost):
    """The dispatch key already holds a kernel that would be lost."""


class _Link(NamedTuple):
    owner: Edits
    function: Kernel
    is_handler: bool  # A handler is given the rest of the chain. A kernel ends the chain.


class _Slot:
    """Our registration for one operator and dispatch key."""

    def __init__(self, operator: Any, key: str) -> None:
        self.operator, self.key = operator, key
        self.links: list[_Link] = []
        self.was_occupied = dispatcher.has_kernel(operator, key)
        # These three take the dispatch key set first.
        self._former = self._for_the_npu = self._for_the_rest = _former_kernel(operator, key)
        self._library: Any = None

    def add(self, link: _Link) -> None:
        self.links.append(link)
        self._rebuild()
        link.owner.on_undo(functools.partial(self._remove, link))
        if self._library is None:
            self._register()

    def _remove(self, link: _Link) -> None:
        with _lock:
            self.links = [other for other in self.links if other is not link]
            self._rebuild()
            if not self.links:
                self._library.reset()
                del _slots[self.operator.name(), self.key]

    def _rebuild(self) -> None:
        kernels = [link.function for link in self.links if not link.is_handler]
        chain = self._for_the_rest = functools.partial(_call_kernel, kernels[0]) if kernels else self._former
        for link in self.links:
            if link.is_handler:
                chain = functools.partial(_call_handler, link.function, chain)
        self._for_the_npu = chain

    def _register(self) -> None:
        operator, key_set, npu, meta = self.operator, _C.DispatchKeySet, _C.DispatchKey.PrivateUse1, _C.DispatchKey.Meta
        tensor_places = dispatcher.tensor_places(operator)

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(keys) is not key_set:
                return self._as_the_former_kernel(keys, *args, **kwargs)
            for place in tensor_places:
                if place < len(args) and type(args[place]) in _NUMBERS:
                    args = tuple(dispatcher.with_tensors(operator, args))
            if keys.has(npu) and not keys.has(meta):  # A fake tensor's kernel runs with both keys.
                return self._for_the_npu(keys, *args, **kwargs)
            return self._for_the_rest(keys, *args, **kwargs)

        # torch.library.Library would refuse a real NPU kernel that another package registers later.
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/library.py#L474
        namespace, _, name = operator.name().partition("::")
        self._library = _C._dispatch_library("IMPL", namespace, "", __file__, 0)
        if not self.was_occupied:
            self._library.impl(name, self.key, kernel, True)
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is replaced.
            self._library.impl(name, self.key, kernel, True)

    def _as_the_former_kernel(self, *args: Any, **kwargs: Any) -> Any:
        """Under a dispatch mode, torch hands the call of a replaced Python kernel, as the emulator's are, to ours."""
        if self.key == NPU and _C._len_torch_dispatch_stack():
            with _disable_current_modes():  # The modes come before the device's key, so they have had their turn.
                if CAN_CALL_A_REPLACED_KERNEL:
                    return self._former(_C.DispatchKeySet(_C.DispatchKey.PrivateUse1), *args, **kwargs)
                return self.operator(*args, **kwargs)
        generic = generic_kernel(self.operator, AUTOGRAD)
        if generic is not None:
            return generic(*args, **kwargs)
        with _C._AutoDispatchBelowAutograd():
            return self.operator(*args, **kwargs)


_slots: dict[tuple[str, str], _Slot] = {}
_lock = threading.RLock()


def wrap_kernel(edits: Edits, operator: Any, handler: Kernel, above_autograd: bool = False) -> None:
    """Send the NPU calls of an operator to ``handler(proceed, *args, **kwargs)``. `proceed` is the former kernel.

    This reaches calls from C++ too, those of the backward pass among them. With `above_autograd`, the handler stands
    before autograd's kernel as well as the device's, so it may see one call twice.
    """
    _add(operator, _keys_to_wrap(operator, above_autograd), _Link(edits, handler, is_handler=True))


def intercept(
    edits: Edits, operator: Any, wanted: Callable[..., bool], compute: Kernel, above_autograd: bool = False
) -> None:
    """Send the NPU calls of an operator for which `wanted(*args)` holds to `compute`, and the rest on as before."""

    def handler(proceed: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        return (compute if wanted(*args) else proceed)(*args, **kwargs)

    wrap_kernel(edits, operator, handler, above_autograd)


def replace(edits: Edits, operator: Any, compute: Kernel, above_autograd: bool = False) -> None:
    """Send all NPU calls of an operator to `compute`. The handlers of other patches still see them first."""
    with _lock:
        keys = _keys_to_wrap(operator, above_autograd)
        if BACKEND_SELECT in keys:  # No former kernel is called, so the device's own key can be taken.
            keys = [NPU if key == BACKEND_SELECT else key for key in keys]
        _add(operator, keys, _Link(edits, compute, is_handler=False))


def wrap_key(edits: Edits, operator: Any, key: str, handler: Kernel) -> None:
    """Like `wrap_kernel`, but at one dispatch key that torch leaves empty, such as BackendSelect or ADInplaceOrView."""
    with _lock:
        if _has_a_foreign_kernel(operator, key):
            raise OccupiedError(f"{operator.name()} already has a kernel for {key}")
        _add(operator, [key], _Link(edits, handler, is_handler=True))


def add_kernel(edits: Edits, operator: Any, key: str, kernel: Kernel, replaces: bool = False) -> None:
    """Give an operator a kernel for one dispatch key. With `replaces`, torch's or torch_npu's own may be there."""
    with _lock:
        if not replaces and _has_a_foreign_kernel(operator, key):
            raise OccupiedError(f"{operator.name()} already has a kernel for {key}")
        _add(operator, [key], _Link(edits, kernel, is_handler=False))


def add_to_library(library: Any, name: str, key: str, kernel: Kernel, with_keyset: bool) -> None:
    """Register a user's kernel for one more key, unless that has one. It lives as long as the user's `library`."""
    if not _C._dispatch_has_kernel_for_dispatch_key(f"{library.ns}::{name}", key):
        library.m.impl(name, key, kernel, with_keyset)


def share_cuda_kernel(custom_op: Any) -> None:
    """Register the CUDA kernel of a user's ``custom_op`` for the NPU too, unless that has one. It is never undone."""
    kernels = custom_op._backend_fns
    if "cuda" in kernels and "npu" not in kernels:
        custom_op.register_kernel("npu", kernels["cuda"])


def has_kernel(operator: Any, key: str) -> bool:
    """Whether the operator has a kernel for this very key. Our handlers do not count, since they compute nothing."""
    slot = _slots.get((dispatcher.name_of(operator), key))
    return _has_a_foreign_kernel(operator, key) or (slot is not None and _has_our_kernel(slot))


def generic_kernel(operator: Any, key: str) -> Kernel | None:
    """The kernel that torch has for any device, which can stand in for the one at the key NPU or AUTOGRAD."""
    for alias in (_COMPOSITE, "Autograd" if key == AUTOGRAD else "CompositeExplicitAutograd"):
        if dispatcher.has_kernel(operator, alias):
            return functools.partial(operator._op_dk, getattr(_C.DispatchKey, alias))
    return None


def _has_our_kernel(slot: _Slot) -> bool:
    return any(not link.is_handler for link in slot.links)


def _has_a_foreign_kernel(operator: Any, key: str) -> bool:
    slot = _slots.get((dispatcher.name_of(operator), key))
    return dispatcher.has_kernel(operator, key) if slot is None else slot.was_occupied


def _add(operator: Any, keys: list[str], link: _Link) -> None:
    name = operator.name()
    with _lock:
        for key in keys:
            # torch keeps one Python function for each operator and key, which it calls under a dispatch mode.
            if f"{name.replace('::', '/')}/{key}" in torch.library._impls:
                raise OccupiedError(f"another package has registered a Python kernel of {name} for {key}")
            if not link.is_handler and (name, key) in _slots and _has_our_kernel(_slots[name, key]):
                raise OccupiedError(f"two patches give {name} a kernel for {key}")
        # A kernel for the device changes what autograd's key does, so every slot is made before any is registered.
        for slot in [_slots.get((name, key)) or _Slot(operator, key) for key in keys]:
            _slots[name, slot.key] = slot
            slot.add(link)


def _keys_to_wrap(operator: Any, above_autograd: bool) -> list[str]:
    is_composite = dispatcher.has_kernel(operator, _COMPOSITE)
    # A composite operator is taken apart at autograd's key, unless the device has a kernel for it.
    if is_composite and not _has_a_foreign_kernel(operator, NPU):
        # With a kernel of ours at the device's key, export and torch.compile would no longer take it apart.
        return [NPU if _has_a_foreign_kernel(operator, BACKEND_SELECT) else BACKEND_SELECT, AUTOGRAD]
    if is_composite and above_autograd:
        return [NPU, AUTOGRAD]
    # The key before the device's is preferred, although calls on the CPU pass it too. Before torch 2.9 a replaced
    # kernel is out of reach. Later, calling it keeps the GIL, and a launch that fails then aborts the process.
    if not _has_a_foreign_kernel(operator, BACKEND_SELECT):
        return [BACKEND_SELECT, AUTOGRAD] if above_autograd else [BACKEND_SELECT]
    if not CAN_CALL_A_REPLACED_KERNEL and generic_kernel(operator, NPU) is None:
        raise OccupiedError(f"{operator.name()} has a kernel for {BACKEND_SELECT}, which this torch cannot wrap")
    return [NPU, AUTOGRAD] if above_autograd else [NPU]


def _former_kernel(operator: Any, key: str) -> Kernel:
    """What a call does at this key without us. It takes the dispatch key set first."""
    if key not in (NPU, AUTOGRAD) and not dispatcher.has_kernel(operator, key):
        return functools.partial(_pass_on, operator, key)
    if CAN_CALL_A_REPLACED_KERNEL:
        return torch.library.get_kernel(operator, key).call_boxed  # type: ignore[no-any-return]
    # Compat: torch < 2.9. The replaced kernel is out of reach, so torch's generic kernel takes its place.
    return functools.partial(_call_kernel, generic_kernel(operator, key) or operator)


def _pass_on(operator: Any, key: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator.redispatch(keys & _keys_after(key), *args, **kwargs)


@functools.cache
def _keys_after(key: str) -> Any:
    return _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, key))


def _call_kernel(kernel: Kernel, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs)


def _call_handler(handler: Kernel, rest: Kernel, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return handler(functools.partial(rest, keys), *args, **kwargs)
