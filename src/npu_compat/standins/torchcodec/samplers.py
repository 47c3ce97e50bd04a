"""Clips of frames, returned as a FrameBatch of clips x frames. Random starts come from torch's generator."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._frame import FrameBatch

__all__ = [
    "clips_at_random_indices",
    "clips_at_random_timestamps",
    "clips_at_regular_indices",
    "clips_at_regular_timestamps",
]


def _require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and value <= 0:
            raise ValueError(f"{name} ({value}) must be > 0")


def _require_range(start: float, end: float) -> None:
    if start >= end:
        raise ValueError(f"sampling_range_start ({start}) must be smaller than sampling_range_end ({end})")


def _clips(
    read: Callable[[list[Any]], FrameBatch], starts: Iterable[Any], length: int, step: float, end: float, policy: str
) -> FrameBatch:
    """`policy` says how to fill a clip that runs past `end`."""
    if policy not in ("repeat_last", "wrap", "error"):
        raise ValueError(f"Invalid policy ({policy}). Supported values are repeat_last, wrap, error.")
    places = []
    for start in starts:
        clip = [place for i in range(length) if (place := start + i * step) < end]
        if len(clip) < length and policy == "error":
            raise ValueError(f"The clip at {start} runs past the end of the video, and the policy is 'error'.")
        places += [clip[i % len(clip) if policy == "wrap" else min(i, len(clip) - 1)] for i in range(length)]
    frames = read(places)
    return FrameBatch(*(part.unflatten(0, (-1, length)) for part in vars(frames).values()))


def _index_range(count: int, length: int, step: int, start: int, end: int | None) -> tuple[int, int]:
    _require_positive(frames_in_video=count, num_frames_per_clip=length, num_indices_between_frames=step)
    start = start + count if start < 0 else start
    end = max(count - step * (length - 1), 1) if end is None else min(end + count if end < 0 else end, count)
    _require_range(start, end)
    return start, end


def _index_sampler(name: str, choose: Callable[[int, int, int], torch.Tensor]) -> Callable[..., FrameBatch]:
    def sample(
        decoder: Any,
        *,
        num_clips: int = 1,
        num_frames_per_clip: int = 1,
        num_indices_between_frames: int = 1,
        sampling_range_start: int = 0,
        sampling_range_end: int | None = None,
        policy: str = "repeat_last",
    ) -> FrameBatch:
        """`num_clips` clips that start within the sampling range, which by default leaves room for a whole clip."""
        _require_positive(num_clips=num_clips)
        count, length, step = len(decoder), num_frames_per_clip, num_indices_between_frames
        starts = choose(*_index_range(count, length, step, sampling_range_start, sampling_range_end), num_clips)
        return _clips(decoder.get_frames_at, starts.tolist(), length, step, count, policy)

    sample.__name__ = sample.__qualname__ = name
    return sample


clips_at_random_indices = _index_sampler("clips_at_random_indices", lambda low, high, n: torch.randint(low, high, (n,)))
clips_at_regular_indices = _index_sampler(
    "clips_at_regular_indices", lambda low, high, n: torch.linspace(low, high - 1, n, dtype=torch.int)
)


def _timed_clips(
    decoder: Any,
    choose: Callable[[float, float], torch.Tensor],
    length: int,
    step: float | None,
    start: float | None,
    end: float | None,
    policy: str,
) -> FrameBatch:
    _require_positive(frames_in_video=len(decoder), num_frames_per_clip=length, seconds_between_frames=step)
    metadata = decoder.metadata
    first, last = metadata.begin_stream_seconds, metadata.end_stream_seconds
    step = 1 / metadata.average_fps if step is None else step
    start = first if start is None else start
    if start < first:
        raise ValueError(f"sampling_range_start ({start}) must be at least {first}")
    end = last - (length - 1) * step if end is None else min(end, last)
    _require_range(start, end)
    starts = [time for time in choose(start, end).tolist() if time < end]
    return _clips(decoder.get_frames_played_at, starts, length, step, last, policy)


def clips_at_random_timestamps(
    decoder: Any,
    *,
    num_clips: int = 1,
    num_frames_per_clip: int = 1,
    seconds_between_frames: float | None = None,
    sampling_range_start: float | None = None,
    sampling_range_end: float | None = None,
    policy: str = "repeat_last",
) -> FrameBatch:
    """`num_clips` clips that start at random times within the sampling range."""
    _require_positive(num_clips=num_clips)

    def choose(start: float, end: float) -> torch.Tensor:
        return torch.rand(num_clips, dtype=torch.float64, device="cpu") * (end - start) + start

    return _timed_clips(
        decoder, choose, num_frames_per_clip, seconds_between_frames, sampling_range_start, sampling_range_end, policy
    )


def clips_at_regular_timestamps(
    decoder: Any,
    *,
    seconds_between_clip_starts: float,
    num_frames_per_clip: int = 1,
    seconds_between_frames: float | None = None,
    sampling_range_start: float | None = None,
    sampling_range_end: float | None = None,
    policy: str = "repeat_last",
) -> FrameBatch:
    """Clips that start at even intervals across the sampling range."""
    _require_positive(seconds_between_clip_starts=seconds_between_clip_starts)

    def choose(start: float, end: float) -> torch.Tensor:
        return torch.arange(start, end, seconds_between_clip_starts, dtype=torch.float64, device="cpu")

    return _timed_clips(
        decoder, choose, num_frames_per_clip, seconds_between_frames, sampling_range_start, sampling_range_end, policy
    )
