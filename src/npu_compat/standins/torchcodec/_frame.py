"""What the decoders return."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor


class Record:
    """A dataclass that prints one field to a line, and its data as a shape."""

    def _items(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self)]  # type: ignore[arg-type]

    def __repr__(self) -> str:
        shown = (("data (shape)", value.shape) if name == "data" else (name, value) for name, value in self._items())
        return f"{type(self).__name__}:\n" + "".join(f"  {name}: {value}\n" for name, value in shown)


@dataclass(repr=False)
class Frame(Record):
    """One picture, with the time at which it appears and how long it stays."""

    data: Tensor
    pts_seconds: float
    duration_seconds: float

    def __post_init__(self) -> None:
        if self.data.ndim != 3:
            raise ValueError(f"data must be 3-dimensional, but its shape is {self.data.shape}")
        self.pts_seconds, self.duration_seconds = float(self.pts_seconds), float(self.duration_seconds)

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._items())


@dataclass(repr=False)
class FrameBatch(Record):
    """Pictures under any number of leading dimensions, which indexing and iteration take away one at a time."""

    data: Tensor
    pts_seconds: Tensor
    duration_seconds: Tensor

    def __post_init__(self) -> None:
        if self.data.ndim < 3:
            raise ValueError(f"data must be at least 3-dimensional, but its shape is {self.data.shape}")
        if not self.data.shape[:-3] == self.pts_seconds.shape == self.duration_seconds.shape:
            shapes = ", ".join(f"{name} is {tuple(value.shape)}" for name, value in self._items())
            raise ValueError(f"The leading dimensions of the inputs do not match: {shapes}")

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, key: Any) -> FrameBatch:
        return FrameBatch(self.data[key], self.pts_seconds[key], self.duration_seconds[key])

    def __iter__(self) -> Iterator[FrameBatch]:
        return map(FrameBatch, self.data, self.pts_seconds, self.duration_seconds)


@dataclass(repr=False)
class AudioSamples(Record):
    """Channels x samples of float32."""

    data: Tensor
    pts_seconds: float
    duration_seconds: float
    sample_rate: int

    def __post_init__(self) -> None:
        if self.data.ndim != 2:
            raise ValueError(f"data must be 2-dimensional, but its shape is {self.data.shape}")
        self.pts_seconds, self.sample_rate = float(self.pts_seconds), int(self.sample_rate)

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._items())
