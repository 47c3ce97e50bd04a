"""Cuts a row into chunks. A scan is then a few batched products within chunks, and a recurrence between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from npu_compat.kernels.recurrent.packing import Spread, starts_of
from npu_compat.torch_internals import modes

CHUNK = 64
# The logarithm of a decay that forgets everything. It is finite, so that a product with zero is zero.
FORGET = -1e30


class Chunks:
    """The layout of one call.

    A scan keeps `count + 1` states: one before each chunk, and one after the last. `initial` and `final` index them.
    A sample begins by forgetting, so `samples` needs no padding. With `bounds`, an empty chunk precedes each sample.
    The state before that chunk is the previous sample's final state, and the one after it is this sample's initial.
    """

    def __init__(self, length: int, samples: Tensor | None, bounds: Tensor | None, dtype: torch.dtype) -> None:
        self._length, self._samples, self._dtype = length, samples, dtype
        usual_length = length if bounds is None else length // (len(bounds) - 1)
        self.size = 2
        while self.size < min(usual_length, CHUNK):
            self.size *= 2
        self.initial: slice | Tensor
        self.final: slice | Tensor
        if bounds is None:
            self._spread = None
            self.count = max(1, -(-length // self.size))
            self.initial, self.final = slice(0, 1), slice(-1, None)
        else:
            self._spread = Spread(bounds, length, self.size, gap=1)
            self.count = self._spread.length // self.size
            self.initial, self.final = self._spread.gaps[:-1] + 1, self._spread.gaps[1:]

    def split(self, x: Tensor, repeats: int = 1) -> Tensor:
        """[batch, tokens, heads, width] as [chunks * batch * heads * repeats, size, width], in the scan's dtype."""
        return self._rearranged(self._padded(x), repeats)

    def split_log_decay(self, log_decay: Tensor) -> Tensor:
        """As `split`, and makes the state forget wherever a sample begins."""
        if self._samples is not None:
            log_decay = log_decay.to(self._dtype).add(starts_of(self._samples)[..., None, None], alpha=FORGET)
        log_decay = self._padded(log_decay)
        if self._spread is not None:
            log_decay = log_decay.to(self._dtype).index_fill(1, self._spread.gaps * self.size, FORGET)
        return self._rearranged(log_decay, 1)

    def join(self, x: Tensor, batch: int, dtype: torch.dtype) -> Tensor:
        """The inverse of `split`."""
        x = x.unflatten(0, (self.count, batch, -1)).permute(1, 0, 3, 2, 4)
        x = x.to(dtype, memory_format=torch.contiguous_format).flatten(1, 2)
        if self._spread is not None:
            return self._spread.together(x)
        return (x if x.shape[1] == self._length else x[:, : self._length]).contiguous()

    def _padded(self, x: Tensor) -> Tensor:
        if self._spread is not None:
            return self._spread.apart(x)
        missing = self.count * self.size - self._length
        return functional.pad(x, (0, 0, 0, 0, 0, missing)) if missing else x

    def _rearranged(self, x: Tensor, repeats: int) -> Tensor:
        x = x.unflatten(1, (self.count, self.size)).permute(1, 0, 3, 2, 4)
        x = x.unsqueeze(3).expand(-1, -1, -1, repeats, -1, -1)
        return x.to(self._dtype, memory_format=torch.contiguous_format).flatten(0, 3).contiguous()


def pairwise_decay(log_decay: Tensor) -> Tensor:
    """For [..., size, 1], the decay from token j to token i at [..., i, j], and zero where j is the later one.

    Each entry is a sum of its own. A difference of two running sums would lose a mild decay that follows a steep one.
    """
    size = log_decay.shape[-2]
    return log_decay.expand(*log_decay.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()


def state_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(each.dtype == torch.float64 for each in tensors) else torch.float32


def is_traced() -> bool:
    """Whether torch.compile or torch.func is at work. They derive a backward pass from the plain formula."""
    return torch.compiler.is_compiling() or modes.is_transformed()


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """Keeps only the arguments for the backward pass, which runs the function again."""
    if not torch.is_grad_enabled() or is_traced():
        return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
