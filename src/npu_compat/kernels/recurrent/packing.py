"""Where packed samples begin and end. Everything here is computed on the card."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def samples_of_bounds(bounds: Tensor, length: int) -> Tensor:
    """The sample of each token: [0, 2, 5] gives [0, 0, 1, 1, 1]. Tokens past the last bound form one more sample."""
    ends = bounds[1:].clamp(0, length).int()
    return ends.new_zeros(length + 1).index_add_(0, ends, torch.ones_like(ends))[:-1].cumsum(0, dtype=torch.int32)


def starts_of(samples: Tensor) -> Tensor:
    """True where a token begins a sample, other than the first of its row."""
    return samples != torch.cat([samples[:, :1], samples[:, :-1]], 1)


class Spread:
    """Moves the samples of one row apart, to make room for a state before each.

    Lengths are counted in units of `unit` tokens. Each sample is padded to whole units, and `gap` empty units precede
    it. With bounds [0, 3, 4], a unit of 2 and a gap of 1, the row `aaab` becomes `.. aa a. .. b. ..`, `gaps` is
    [0, 3, 5], and more padding follows. The new length depends only on shapes, so the host need not read the bounds.
    """

    def __init__(self, bounds: Tensor, length: int, unit: int, gap: int) -> None:
        starts = bounds.clamp(0, length).long()
        lengths = functional.pad(starts[1:], (0, 1), value=length) - starts
        sizes = (lengths + (unit - 1)) // unit + gap
        self.gaps = sizes.cumsum(0) - sizes
        """The first unit of each gap. There is one more gap after the last sample."""
        self.length = (length // unit + len(bounds) * (gap + 1)) * unit
        shifts = (self.gaps + gap) * unit - starts
        tokens = torch.arange(length, device=bounds.device)
        self._places = tokens + shifts.index_select(0, samples_of_bounds(bounds, length))

    def apart(self, x: Tensor) -> Tensor:
        return x.new_zeros(1, self.length, *x.shape[2:]).index_copy(1, self._places, x)

    def together(self, x: Tensor) -> Tensor:
        return x.index_select(1, self._places)
