"""The masks of ``memory_efficient_attention``. Each describes itself on the host, so none is built or read."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from npu_compat.attention import key_ranges, top_left
from npu_compat.attention.pattern import CAUSAL, FULL, Band, Pattern, Sample


class AttentionBias:
    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """The mask as zeros and minus infinity."""
        raise NotImplementedError

    def to(self, device: Any) -> Any:
        return self


def _additive(pattern: Pattern, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
    ranges = key_ranges.of_pattern(key_ranges.Shape(1, *shape[-2:]), pattern)
    start, stop = (torch.as_tensor(edge, device=device)[:, None] for edge in (ranges.start, ranges.stop))
    key = torch.arange(shape[-1], device=device)
    return torch.zeros(shape[-2:], dtype=dtype, device=device).masked_fill((key < start) | (key >= stop), -torch.inf)


def _window(size: int) -> Band:
    if size <= 0:
        raise ValueError(f"window_size must be positive, not {size}")
    return Band(size - 1, 0)


class _BandMask(AttentionBias):
    def _band(self) -> Band:
        return CAUSAL

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        pattern = Pattern(((0, shape[-2], 0, shape[-1]),), self._band())
        return _additive(pattern, shape, dtype, device).expand(*shape).contiguous()


class LowerTriangularMask(_BandMask):
    """Causal, with the first query at the first key."""

    def __init__(self, device: Any = None) -> None:
        pass

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        return torch.full(tuple(shape), -torch.inf, dtype=dtype, device=device).triu(1)

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def to(self, device: Any) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))


class LowerTriangularFromBottomRightMask(_BandMask):
    """Causal, with the last query at the last key."""

    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def __post_init__(self) -> None:
        self._band()

    def _band(self) -> Band:
        return _window(self._window_size)


@dataclass
class LocalAttentionFromBottomRightMask(_BandMask):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        if min(self._band()) < 0:
            raise ValueError(f"window_left and window_right must not be negative, but are {tuple(self._band())}")

    def _band(self) -> Band:
        return Band(self.window_left, self.window_right)


class _SeqLenInfo:
    """Samples laid end to end or, with `padding`, each at the start of a slot of that size."""

    def __init__(self, lengths: Iterable[int], device: Any = None, padding: int | None = None) -> None:
        self.seqlen_py, self.padding, self._device = list(map(operator.index, lengths)), padding, device
        self.min_seqlen, self.max_seqlen = min(self.seqlen_py, default=0), max(self.seqlen_py, default=0)
        if self.min_seqlen < 0 or (padding is not None and self.max_seqlen > padding):
            limit = "" if padding is None else f" or exceed the padding of {padding}"
            raise ValueError(f"lengths must not be negative{limit}, but are {self.seqlen_py!r:.80}")
        slots = self.seqlen_py if padding is None else [padding] * len(self.seqlen_py)
        self.seqstart_py = list(itertools.accumulate(slots, initial=0))

    @property
    def seqstart(self) -> Tensor:
        return torch.tensor(self.seqstart_py, dtype=torch.int32, device=self._device or "cuda")

    @property
    def seqlen(self) -> Tensor:
        return torch.tensor(self.seqlen_py, dtype=torch.int32, device=self._device or "cuda")

    def to(self, device: Any) -> _SeqLenInfo:
        return _SeqLenInfo(self.seqlen_py, device, self.padding)

    def intervals(self) -> list[tuple[int, int]]:
        return [(start, start + length) for start, length in zip(self.seqstart_py[:-1], self.seqlen_py, strict=True)]

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"the tensor to split must be [1, {self.seqstart_py[-1]}, ...], not {list(x.shape)}")
        sizes = batch_sizes or [1] * len(self.seqlen_py)
        cuts = [self.seqstart_py[sample] for sample in itertools.accumulate(sizes, initial=0)]
        parts = x[0].split([end - start for start, end in itertools.pairwise(cuts)])
        return [part.unflatten(0, (size, len(part) // size)) for part, size in zip(parts, sizes, strict=True)]


@dataclass
class _PackedMask(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    _BAND: ClassVar[Band] = FULL

    def __post_init__(self) -> None:
        counts = len(self.q_seqinfo.seqlen_py), len(self.k_seqinfo.seqlen_py)
        if counts[0] != counts[1]:
            raise ValueError(f"q_seqlen has {counts[0]} samples, but kv_seqlen has {counts[1]}")
        self._band()

    def _band(self) -> Band:
        return _window(self._window_size) if hasattr(self, "_window_size") else self._BAND

    def _aligned(self, samples: tuple[Sample, ...]) -> Pattern:
        return Pattern(samples, self._band())

    def _pattern(self, query_shape: Sequence[int], keys: int) -> Pattern:
        given, wanted = (*query_shape, keys), (1, self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1])
        if given != wanted:
            raise ValueError(f"this {type(self).__name__} is for (batch, queries, keys) = {wanted}, not {given}")
        pairs = zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)
        return self._aligned(tuple([(*own, *seen) for own, seen in pairs]))

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        return _additive(self._pattern((1, shape[-2]), shape[-1]), shape, dtype, device).expand(*shape)

    def to(self, device: Any) -> Any:
        moved = copy.copy(self)
        moved.q_seqinfo, moved.k_seqinfo = self.q_seqinfo.to(device), self.k_seqinfo.to(device)
        return moved


def _lengths(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.shape[1] for tensor in tensors for _ in range(len(tensor))]


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None]


@dataclass
class BlockDiagonalMask(_PackedMask):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> BlockDiagonalMask:
        queries = _SeqLenInfo(q_seqlen, device)
        return cls(queries, queries if kv_seqlen is None else _SeqLenInfo(kv_seqlen, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[BlockDiagonalMask, Tensor]:
        """The mask for tensors of [batch, length, ...], and those tensors as one of [1, tokens, ...]."""
        mask = cls.from_seqlens(_lengths(tensors))
        mask._batch_sizes = list(map(len, tensors))
        return mask, _packed(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[BlockDiagonalMask, Tensor, Tensor, Tensor | None]:
        mask = cls.from_seqlens(_lengths(tensors_q), _lengths(tensors_k))
        mask._batch_sizes = list(map(len, tensors_q))
        return mask, _packed(tensors_q), _packed(tensors_k), None if tensors_v is None else _packed(tensors_v)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqlen_py != self.k_seqinfo.seqlen_py:
            raise ValueError("the queries and the keys differ in length: call split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> BlockDiagonalCausalFromBottomRightMask:
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_local_attention(self, window_size: int) -> BlockDiagonalCausalLocalAttentionMask:
        return BlockDiagonalCausalLocalAttentionMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> BlockDiagonalCausalLocalAttentionFromBottomRightMask:
        arguments = (self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size)
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*arguments)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Causal, with each sample's first query at its first key."""

    _BAND = CAUSAL

    def _aligned(self, samples: tuple[Sample, ...]) -> Pattern:
        return top_left.of_samples(samples, self._band().left)


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    _BAND = CAUSAL


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


class BlockDiagonalPaddedKeysMask(_PackedMask):
    """The keys lie in a cache that has a slot of `kv_padding` tokens for each sample."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Any = None,
    ) -> BlockDiagonalPaddedKeysMask:
        return cls(_SeqLenInfo(q_seqlen, device), _SeqLenInfo(kv_seqlen, device, kv_padding))


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _BAND = CAUSAL
