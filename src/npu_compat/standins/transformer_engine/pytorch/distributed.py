"""Collectives over the first dimension, random states for each kind of parallelism, and recomputation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor

from npu_compat.standins.absent import refusal, refuse_unless_default


def get_distributed_world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else 1


def get_distributed_rank(group: Any = None) -> int:
    return dist.get_rank(group)


def gather_along_first_dim(inp: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """The result and, with `async_op`, the work to wait for. The three collectives have no gradient."""
    whole = inp.new_empty(len(inp) * dist.get_world_size(process_group), *inp.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, inp.contiguous(), process_group, async_op)


def reduce_scatter_along_first_dim(inp: Tensor, tp_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    size, remainder = divmod(len(inp), dist.get_world_size(tp_group))
    if remainder:
        raise ValueError(
            f"sequence parallelism cannot share {len(inp)} rows among {dist.get_world_size(tp_group)} ranks"
        )
    shard = inp.new_empty(size, *inp.shape[1:])
    return shard, dist.reduce_scatter_tensor(shard, inp.contiguous(), group=tp_group, async_op=async_op)


def allreduce(inp: Tensor, tp_group: Any = None, async_op: bool = False) -> tuple[Tensor, Any]:
    inp = inp.contiguous()
    return inp, dist.all_reduce(inp, group=tp_group, async_op=async_op)


class SumOverRanks(torch.autograd.Function):
    """Adds the ranks' partial results. With `scatters`, each rank keeps its own rows, and otherwise all of them.

    The sum is made in place, so the caller must not use `partial` again.
    """

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Any, scatters: bool) -> Tensor:
        ctx.group, ctx.scatters = group, scatters
        return (reduce_scatter_along_first_dim if scatters else allreduce)(partial, group)[0].detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gather_along_first_dim(grad, ctx.group)[0] if ctx.scatters else grad, None, None


class CudaRNGStatesTracker:
    """Named states of the card's generator, so that ranks draw alike in some places and differently in others."""

    def __init__(self) -> None:
        # Megatron takes its subclass to hold generators that a CUDA graph can share, and these are plain states.
        if type(self).__module__.startswith("megatron."):
            raise refusal(
                "Transformer Engine's tracker of random states in Megatron", "--te-rng-tracker and --cuda-graph-impl"
            )
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = states

    def add(self, name: str, seed: int) -> None:
        if seed in self.seeds_ or name in self.states_:
            raise RuntimeError(f"the tracker already has the seed {seed} or the name {name}")
        self.seeds_.add(seed)
        self.states_[name] = torch.cuda.get_rng_state()
        with self.fork(name):
            torch.cuda.manual_seed(seed)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        if name not in self.states_:
            raise KeyError(f"the tracker has no state named {name}")
        outer = torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = torch.cuda.get_rng_state()
            torch.cuda.set_rng_state(outer)


@contextlib.contextmanager
def activation_recompute_forward(activation_recompute: bool = False, recompute_phase: bool = False) -> Iterator[None]:
    """Transformer Engine notes the phase only for its FP8 scales."""
    yield


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: Any = None,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    """torch's checkpoint, in which the recomputation also starts from the tracker's states of the first pass."""
    flag = "--distribute-saved-activations"
    refuse_unless_default("checkpoint", flag, distribute_saved_activations=distribute_saved_activations)
    own = {name: kwargs.pop(name) for name in ("context_fn", "determinism_check", "debug") if name in kwargs}
    tracker = None if get_rng_state_tracker is None else get_rng_state_tracker()
    first_states: list[dict[str, Tensor]] = []

    def run(on_card: Tensor, *inputs: Any) -> Any:
        if tracker is None:
            return function(*inputs, **kwargs)
        present = tracker.get_states()
        if not first_states:
            first_states.append(present)
            return function(*inputs, **kwargs)
        tracker.set_states(dict(first_states[0]))
        try:
            return function(*inputs, **kwargs)
        finally:
            tracker.set_states(present)

    # torch's reentrant form gives no gradient to a tensor that is passed by name.
    is_reentrant = use_reentrant and not own and not any(isinstance(each, Tensor) for each in kwargs.values())
    # torch restores the random state of a card only if a positional argument is on it.
    on_card = torch.empty(0, device="cuda")
    return torch.utils.checkpoint.checkpoint(run, on_card, *args, use_reentrant=is_reentrant, **own)
