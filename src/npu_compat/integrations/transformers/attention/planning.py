"""Turns what a layer was given (a mask, boundaries, positions) into a plan, once for all the layers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from npu_compat.attention.pattern import FULL, Band
from npu_compat.integrations.transformers.attention import key_ranges, snapshots
from npu_compat.integrations.transformers.attention.key_ranges import KeyRanges, Shape
from npu_compat.integrations.transformers.attention.pattern import Pattern
from npu_compat.integrations.transformers.attention.plan import Plan
from npu_compat.integrations.transformers.attention.snapshots import Snapshot


class Packing(NamedTuple):
    """The arguments that may say where samples begin. As under flash-attn, they count only if nothing is padded."""

    cu_seq_lens_q: torch.Tensor | None = None
    cu_seq_lens_k: torch.Tensor | None = None
    position_ids: torch.Tensor | None = None

    @classmethod
    def of(cls, shape: Shape, arguments: dict[str, Any]) -> Packing:
        of_queries, of_keys = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
        if of_queries is not None and of_keys is not None:
            return cls(torch.as_tensor(of_queries), torch.as_tensor(of_keys))
        if of_queries is not None or of_keys is not None:
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
        positions = arguments.get("position_ids")
        if not isinstance(positions, torch.Tensor) or positions.is_floating_point():
            return cls()
        one_for_each_token = positions.shape in (shape[:2], (1, shape.queries))
        return cls(position_ids=positions if one_for_each_token and shape.keys == shape.queries > 1 else None)

    @property
    def is_given(self) -> bool:
        return any(tensor is not None for tensor in self)


def _serials(taken: list[Snapshot | None]) -> tuple[int | None, ...]:
    return tuple(snapshot.serial if snapshot else None for snapshot in taken)


def _samples(shape: Shape, packing: list[Snapshot | None], band: Band) -> KeyRanges | None:
    of_queries, of_keys, positions = packing
    if of_queries and of_keys:
        return key_ranges.of_boundaries(shape, of_queries.values, of_keys.values, band)
    boundaries = key_ranges.restarts(shape, positions.values) if positions else None
    return None if boundaries is None else key_ranges.of_boundaries(shape, boundaries, boundaries, band)


def for_padding(shape: Shape, padding: torch.Tensor | None, band: Band, packing: Packing, layer: object) -> Plan:
    """flash-attn's way to say it: a 2-D mask or none, and the layer's own band."""
    taken, _ = snapshots.take([padding, *packing], layer)
    plans = next((snapshot.derived for snapshot in taken if snapshot), {})
    key = (shape, band, _serials(taken))
    if key not in plans:
        ranges = key_ranges.of_padding(shape, taken[0].values if taken[0] else None, band)
        plans[key] = Plan((_samples(shape, taken[1:], band) if ranges.live.all() else None) or ranges)
    plan: Plan = plans[key]
    return plan


def for_pattern(pattern: Pattern, band: Band, packing: Packing, layer: object) -> Plan:
    """The mask function's way. It misses packing whenever the model has made a cache, so that is added here."""
    taken = pattern.read(packing, layer)
    key = _serials(taken)
    if key not in pattern.plans:
        pattern.plans[key] = _plan_pattern(pattern, band, taken)
    plan: Plan = pattern.plans[key]
    return plan


def _plan_pattern(pattern: Pattern, band: Band, packing: list[Snapshot | None]) -> Plan:
    shape, (of_queries, of_keys, _) = pattern.shape, packing
    samples = _samples(shape, packing, FULL) if pattern.live().all() else None
    if samples and of_queries and of_keys and not np.array_equal(of_queries.values, of_keys.values):
        # Each sample has earlier keys of its own, which the mask function, counting along the row, knows nothing of.
        return Plan(key_ranges.of_boundaries(shape, of_queries.values, of_keys.values, band))
    if (ranges := pattern.ranges()) is None:
        return Plan(samples or key_ranges.of_padding(shape, None, FULL), pattern.visible)
    return Plan(ranges.within(samples) if samples else ranges)
