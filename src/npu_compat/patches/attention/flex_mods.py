"""Records what a `mask_mod` or `score_mod` computes, so that it can be compared and run again later.

A function's identity says too little: its closure and the tensors in it may change between two calls, or between the
forward and the backward pass. A recording holds the operators, the constants and the captured tensors of one call.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten


class _Slot(NamedTuple):
    """Stands for a tensor: an argument of the function, a captured tensor, or a step's result."""

    number: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    leaves: list[Any]
    structure: Any
    results: list[_Slot]


def _index(tensor: Tensor, index: Any) -> Tensor:
    """``tensor[index]``, which would read a scalar index from the card, and fails on one under vmap."""
    parts = list(index) if isinstance(index, tuple) else [index]
    for axis in reversed(range(len(parts))):
        if isinstance(parts[axis], int):
            tensor = tensor.select(axis, parts.pop(axis))
    while parts and parts[-1] is Ellipsis:
        parts.pop()
    if not all(isinstance(part, Tensor) or part == slice(None) for part in parts):
        return tensor[tuple(parts)]
    indices = [part if isinstance(part, Tensor) else None for part in parts]
    return torch.ops.aten.index(tensor, indices) if any(part is not None for part in indices) else tensor


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.captured: dict[_Slot, Tensor] = {}
        self._slots: dict[int, _Slot] = {}
        self._tensors: list[Tensor] = []  # They are kept alive so that no id is used twice.

    def add(self, tensor: Tensor) -> _Slot:
        slot = self._slots[id(tensor)] = _Slot(len(self._tensors))
        self._tensors.append(tensor)
        return slot

    def slot_of(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._slots:
            self.captured[self.add(value)] = value
        return self._slots[id(value)] if isinstance(value, Tensor) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = tree_flatten((args, kwargs or {}))
        if func is Tensor.__getitem__ and not any(leaf is None or leaf is Ellipsis for leaf in leaves[:-1]):
            func = _index
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if tensors or func is Tensor.__setitem__:  # Any other result, such as a dtype, becomes a constant.
            self.steps.append(_Step(func, list(map(self.slot_of, leaves)), structure, list(map(self.add, tensors))))
        return result


class RecordedMod:
    """Its arguments are the score, if it has one, and then the batch, head, query and key indices."""

    def __init__(self, function: Callable[..., Any], device: torch.device, score_dtype: Any = None) -> None:
        recorder, name = _Recorder(), "mask_mod" if score_dtype is None else "score_mod"

        def record(*scalars: Tensor) -> Tensor:
            self._arguments = list(map(recorder.add, scalars))
            with recorder:
                result = function(*scalars)
            if not isinstance(result, Tensor) or result.dim() or (score_dtype is None and result.dtype != torch.bool):
                wanted = "a scalar bool tensor" if score_dtype is None else "a scalar tensor"
                raise ValueError(f"{name} must return {wanted}, not {result!r:.80}")
            self._result = recorder.slot_of(result)
            return result

        probes = list(torch.zeros(4, 1, dtype=torch.int64, device=device))
        if score_dtype is not None:
            probes.insert(0, torch.zeros(1, dtype=score_dtype, device=device))
        with torch.no_grad():  # vmap refuses a branch on the indices, which the recording would miss.
            torch.vmap(record)(*probes)
        self._steps, self._captured_slots = recorder.steps, list(recorder.captured)
        self.captured = list(recorder.captured.values())

    @property
    def is_identity(self) -> bool:
        return self._result == self._arguments[0]

    @property
    def program(self) -> Hashable:
        """Equal for two recordings that compute the same from equal captured tensors."""
        steps = tuple((step.function, repr(step.leaves), repr(step.structure)) for step in self._steps)
        return steps, self._result

    def depends_on(self, argument: int) -> bool:
        """Whether the result may change with an argument. ``b.new_ones(())`` takes only its device."""
        reached = {self._arguments[argument]}
        for step in self._steps:
            slots = [leaf for leaf in step.leaves if isinstance(leaf, _Slot)]
            if getattr(step.function, "__name__", "") in ("new_ones", "new_zeros") or reached.isdisjoint(slots):
                continue
            reached.update(step.results or slots)
        return self._result in reached

    def over(self, indices: Sequence[Tensor], scores: Tensor | None = None) -> Tensor:
        """The result for every combination of the four indices, as [B, N, queries, keys]."""
        function: Callable[..., Tensor] = self._replay
        for axis in reversed(range(4)):
            mapped = tuple(0 if other == axis else None for other in range(4))
            function = torch.vmap(function, mapped if scores is None else (0, *mapped))
        return function(*indices) if scores is None else function(scores, *indices)

    def _replay(self, *scalars: Tensor) -> Tensor:
        values = dict(zip([*self._arguments, *self._captured_slots], [*scalars, *self.captured], strict=True))
        for function, leaves, structure, results in self._steps:
            args, kwargs = tree_unflatten([values[x] if isinstance(x, _Slot) else x for x in leaves], structure)
            tensors = [leaf for leaf in tree_leaves(function(*args, **kwargs)) if isinstance(leaf, Tensor)]
            values.update(zip(results, tensors, strict=True))
        return values[self._result]
