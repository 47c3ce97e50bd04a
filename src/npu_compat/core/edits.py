"""Changes to other packages, recorded so that they can be undone."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, MutableMapping
from types import ModuleType
from typing import Any

from npu_compat.core import signatures

_ABSENT: Any = object()
# These packages keep the functions that they imported early. A patch names each place in them that is to change.
_KEEP_ORIGINALS = ("torch", "torch_npu", "npu_compat", "npu_compat_emulator")


class Edits:
    """The changes of one patch."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self.deferred: list[Callable[[], object]] = []  # The patch table runs these.
        self._replaced: dict[int, tuple[object, object, ModuleType]] = {}

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module, class or instance."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if isinstance(owner, ModuleType) and callable(original) and original is not value:
            self._replaced[id(original)] = (original, value, owner)
        self.on_undo(lambda: delattr(owner, name) if original is _ABSENT else setattr(owner, name, original))

    def wrap(self, owner: object, name: str, wrapper_of: Callable[[Any], Callable[..., Any]]) -> None:
        """Replace a function or plain method by `wrapper_of(original)`, under the original's name and signature."""
        original = getattr(owner, name)
        self.set(owner, name, signatures.wraps(original)(wrapper_of(original)))

    def wrap_with(self, owner: object, name: str, handler: Callable[..., Any]) -> None:
        """Send the calls of a function or plain method to ``handler(original, *args, **kwargs)``.

        This puts one more frame on the stack than `wrap`. Use that for hot paths, and where the caller's frame is read.
        """
        self.wrap(owner, name, lambda original: lambda *args, **kwargs: handler(original, *args, **kwargs))

    def set_item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        """Set an entry of a registry, or of ``os.environ``."""
        original = mapping.get(key, _ABSENT)
        mapping[key] = value
        self.on_undo(lambda: mapping.pop(key, None) if original is _ABSENT else mapping.__setitem__(key, original))

    def remove_item(self, mapping: MutableMapping[Any, Any], key: object) -> None:
        if key in mapping:
            original = mapping.pop(key)
            self.on_undo(lambda: mapping.__setitem__(key, original))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def defer(self, work: Callable[[], object]) -> None:
        """Leave `work` until a card is first used, so that a process which uses none does not pay for it.

        It suits kernels, which only a tensor on a card reaches. It does not suit a function that a program may import.
        """
        self.deferred.append(work)

    def is_empty(self) -> bool:
        return not self._undo and not self.deferred

    def undo(self) -> None:
        self.deferred.clear()
        while self._undo:
            self._undo.pop()()
        self._replaced.clear()


def rebind_early_imports(all_edits: Iterable[Edits]) -> None:
    """Point at the patched function each ``from torch.cuda import is_available`` that ran before the patches did."""
    replaced = {key: (edits, entry) for edits in all_edits for key, entry in edits._replaced.items()}
    if not replaced:
        return
    for module_name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or module_name.partition(".")[0] in _KEEP_ORIGINALS:
            continue
        # vars(module) would make a lazy module load.
        namespace = object.__getattribute__(module, "__dict__")
        if replaced.keys().isdisjoint(map(id, list(namespace.values()))):
            continue
        for name, value in list(namespace.items()):
            while id(value) in replaced and replaced[id(value)][1][2] is not module:
                edits, (_, value, _) = replaced[id(value)]
                edits.set_item(namespace, name, value)
