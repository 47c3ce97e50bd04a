"""Lets a program overwrite an input that a fused operator saves for backward, and that its own formula does not.

A 16-bit norm saves only its float32 copy of x, so ``x += f(norm(x))`` trains on CUDA. The fused one saves x itself.
A copy would cost a launch in every norm, so x is copied only until a backward pass has shown that the program leaves it
alone, and for good once one has shown otherwise. For a program that starts to write later, the result is kept as a
spare, from which that one step can recover x. The next layer usually keeps the result anyway.

A write through ``.data`` counts no version, so a definition's first backward pass also compares x with its copy.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from npu_compat.kernels import checked
from npu_compat.torch_internals import capture, modes, torch_private

_NO_MEMORY = torch.empty(0, device="cpu")
_MOST_OWNERS = 4096


class WriteHistory:
    """What the backward passes of one definition have found. Each model must earn the trust for itself."""

    def __init__(self) -> None:
        self.has_finished = self.has_written = False
        self._finished: dict[object, StorageWeakRef | None] = {}

    @staticmethod
    def owner_of(weight: Tensor | None) -> StorageWeakRef | None:
        """A model is known by its weight's storage. A weak reference to the weight would forbid ``swap_tensors``."""
        return StorageWeakRef(weight.untyped_storage()) if isinstance(weight, torch.nn.Parameter) else None

    def trusts(self, owner: StorageWeakRef | None) -> bool:
        return not self.has_written and (owner and owner.cdata) in self._finished

    def finish(self, owner: StorageWeakRef | None) -> None:
        self.has_finished = True
        if len(self._finished) >= _MOST_OWNERS:  # ZeRO-3 gives a weight new storage in every step.
            self._finished.clear()
        self._finished.setdefault(owner and owner.cdata, owner)  # The reference keeps that address from being reused.


class _VersionProbe:
    """Tells whether a tensor has been written since, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._handle = tensor.detach()
        self._version = torch_private.write_count(self._handle)
        if self._version is not None:
            self._handle.data = _NO_MEMORY  # The handle still shares the tensor's version counter.

    def is_written(self) -> bool:
        return torch_private.write_count(self._handle) != self._version


class WriteWatch:
    """Follows x and the weight of one call from the forward pass to the backward pass."""

    def __init__(self, history: WriteHistory, owner: StorageWeakRef | None, x: Tensor, weight: Tensor) -> None:
        self._owner, is_trusted = owner, history.trusts(owner)
        # A recomputation always copies, since the forward pass that it repeats may have relied on a copy.
        always_copies = x.is_inference() or torch_private.is_in_backward()
        self._copies = not is_trusted or always_copies
        self._copies_weight = not is_trusted or weight.is_inference()
        self._compares = not (history.has_finished or always_copies or checked.is_suspended())
        self._history = WriteHistory() if checked.is_suspended() else history  # A check says nothing of the program.
        self._x, self._weight = _VersionProbe(x), _VersionProbe(weight)

    def to_save(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        self._alias = x.data if self._compares else None
        # Selective checkpointing must see the same operators, whichever branch is taken.
        with modes.without_dispatch_modes():
            # The alias has a version counter of its own, so autograd leaves a write to us.
            x = x.clone() if self._copies else torch.ops.aten._unsafe_view.default(x, x.shape)
            return x, weight.clone() if self._copies_weight else weight

    def spare(self, x: Tensor, result: Tensor) -> Tensor:
        """What to save beside x. If x is a copy, that is the tensor to compare it with, or else the copy again."""
        if self._copies:
            alias, self._alias = self._alias, None
            return x if alias is None else alias
        self._result = _VersionProbe(result)
        return result.data

    def has_spare(self) -> bool:
        return not self._result.is_written()

    def finish(self, x: Tensor, spare: Tensor) -> bool:
        """Records what the program did. Returns whether the saved x has been overwritten."""
        is_written = self._x.is_written()
        if self._compares and not (is_written or self._history.has_written or capture.is_capturing()):
            with modes.without_dispatch_modes():
                is_written = not (spare.untyped_storage().nbytes() and torch.equal(x, spare))
        if is_written or self._weight.is_written():
            self._history.has_written = True
        self._history.finish(self._owner)
        # After a recomputation, both tensors are its one copy of x.
        return is_written and not self._copies and x.data_ptr() != spare.data_ptr()
