"""torchcodec's VideoDecoder."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from npu_compat.video.cards import card_for
from npu_compat.video.frames import Frames, Video
from npu_compat.video.notices import warn
from npu_compat.video.pixels import TO_RGB, Filter, Recipe, quarter_turns, turning
from npu_compat.video.track import NoSuchStream

from .._frame import Frame, FrameBatch
from ..transforms import as_filters
from ._inputs import read_frame_mappings, read_source
from ._metadata import Extent, VideoStreamMetadata, describe_video, upright_size


@dataclass
class CpuFallbackStatus:
    """True if frames that were asked for on a GPU are decoded on the CPU."""

    status_known: bool = True
    _is_fallback: bool = False

    def __bool__(self) -> bool:
        return self._is_fallback

    def __str__(self) -> str:
        if self:
            return "[CUDA] Fallback status: Falling back due to: no NVDEC on Ascend"
        return "[CPU] Fallback status: No fallback required"


class VideoDecoder:
    """Decodes one video stream of a path, URL, bytes, uint8 tensor or binary file object to uint8 RGB.

    ``seek_mode="exact"`` scans the file once. "approximate" trusts the header's frame rate and length instead.
    """

    def __init__(
        self,
        source: Any,
        *,
        stream_index: int | None = None,
        dimension_order: str = "NCHW",
        num_ffmpeg_threads: int = 1,
        device: Any = None,
        seek_mode: str = "exact",
        transforms: Sequence[Any] | None = None,
        custom_frame_mappings: Any = None,
    ) -> None:
        if seek_mode not in ("exact", "approximate"):
            raise ValueError(f"Invalid seek mode ({seek_mode}). Supported values are exact, approximate.")
        if dimension_order not in ("NCHW", "NHWC"):
            raise ValueError(f"Invalid dimension order ({dimension_order}). Supported values are NCHW, NHWC.")
        if num_ffmpeg_threads is None or num_ffmpeg_threads < 0:
            raise ValueError(f"num_ffmpeg_threads = {num_ffmpeg_threads!r} should be an int, with 0 for automatic.")
        if custom_frame_mappings is not None and seek_mode == "approximate":
            raise ValueError("custom_frame_mappings is incompatible with seek_mode='approximate'.")
        timeline = seek_mode == "exact" if custom_frame_mappings is None else read_frame_mappings(custom_frame_mappings)
        self._card = card_for(torch.get_default_device() if device is None else device)
        try:
            self._video = Video(read_source(source), stream=stream_index, threads=num_ffmpeg_threads, timeline=timeline)
        except NoSuchStream as error:
            raise ValueError(str(error)) from None
        self._extent = Extent.of(self._video)
        if self._video.timeline is not None and self._video.timeline.cut_short:
            warn(f"{self._video.source.name} is cut short: only {len(self)} of its frames are there.")
        self._channels_first = dimension_order == "NCHW"
        self._filters: list[Filter] = []
        self._transformed_size = None
        if transforms:
            self._filters, self._transformed_size = as_filters(transforms, upright_size(self._video))
        self.stream_index = self._video.header.index
        self.cpu_fallback = CpuFallbackStatus(_is_fallback=self._card is not None)

    # The metadata is built on demand, because its rotation costs a decoded frame if none has been read yet.
    @functools.cached_property
    def metadata(self) -> VideoStreamMetadata:
        return describe_video(self._video, self._extent)

    def __len__(self) -> int:
        return self._extent.frames

    def __getitem__(self, key: Any) -> torch.Tensor:
        if isinstance(key, numbers.Integral):
            return self._tensor(self._video.read([self._in_range(int(key))], self._recipe).pixels[0])
        if isinstance(key, slice):
            return self.get_frames_in_range(key.start, key.stop, key.step).data
        raise TypeError(f"Unsupported key type: {type(key)}. Supported types are int and slice.")

    def get_frame_at(self, index: int) -> Frame:
        """The frame at an index, which may count from the end."""
        return self._frame(self._video.read([self._in_range(index)], self._recipe))

    def get_frames_at(self, indices: Any) -> FrameBatch:
        """The frames at a list or tensor of indices, in any order and with repeats."""
        wanted = indices.to(torch.int64).tolist() if isinstance(indices, torch.Tensor) else indices
        return self._batch([self._in_range(index) for index in wanted])

    def get_frames_in_range(self, start: int, stop: int, step: int = 1) -> FrameBatch:
        """The frames of a slice."""
        start, stop, step = slice(start, stop, step).indices(len(self))
        if step < 0 or start - stop >= step:
            raise RuntimeError(f"Frames {start} to {stop} in steps of {step} do not run forwards.")
        return self._batch(range(start, stop, step))

    def get_frame_played_at(self, seconds: float) -> Frame:
        """The frame on screen at a time."""
        self._check_time(seconds, "pts in seconds", IndexError)
        return self._frame(self._video.read_played_at(float(seconds), self._recipe))

    def get_frames_played_at(self, seconds: Any) -> FrameBatch:
        """The frames on screen at a list or tensor of times."""
        try:
            times = [float(time) for time in (seconds.tolist() if isinstance(seconds, torch.Tensor) else seconds)]
        except (TypeError, ValueError) as error:
            raise ValueError(f"seconds must be a sequence of numbers: {error}") from error
        for time in times:
            self._check_time(time, "pts in seconds", RuntimeError)
        return self._batch([self._index_on_screen(time) for time in times])

    def get_frames_played_in_range(
        self, start_seconds: float, stop_seconds: float, fps: float | None = None
    ) -> FrameBatch:
        """The frames on screen from one time up to another. With `fps`, they are dropped or repeated to that rate."""
        start, stop = float(start_seconds), float(stop_seconds)
        self._check_time(start, "start seconds", ValueError)
        if not start <= stop <= self._extent.end:
            raise ValueError(f"Invalid stop seconds: {stop}. It must be from {start} to {self._extent.end}.")
        if start == stop:
            return self._batch([])
        if fps is None:
            indices = range(self._index_on_screen(start), self._count_before(stop))
            return self._batch([self._in_range(index) for index in indices])
        if not fps > 0:
            raise RuntimeError(f"fps must be positive, got {fps}")
        times = start + np.arange(math.floor((stop - start) * fps + 0.5)) * (1 / fps)
        data = self._batch([self._index_on_screen(time) for time in times]).data
        return FrameBatch(data, torch.from_numpy(times), torch.from_numpy(np.full(len(times), 1 / fps)))

    def get_all_frames(self, fps: float | None = None) -> FrameBatch:
        """Every frame, or the whole video at another rate."""
        return self.get_frames_played_in_range(self._extent.begin, self._extent.end, fps)

    def _get_key_frame_indices(self) -> torch.Tensor:
        if self._video.timeline is None:
            raise RuntimeError("The keyframes are known only with seek_mode='exact'.")
        return torch.tensor(self._video.timeline.key_indices(), dtype=torch.int64, device="cpu")

    def _in_range(self, index: Any) -> int:
        try:
            index = operator.index(index)
        except TypeError:
            raise RuntimeError(f"A frame index must be an integer, not {index!r}") from None
        count = len(self)
        if not -count <= index < count:
            raise IndexError(f"Invalid frame index={index}: {self._video.source.name} has {count} frames.")
        return int(index % count)

    def _check_time(self, seconds: float, what: str, error: type[Exception]) -> None:
        begin, end = self._extent.begin, self._extent.end
        if not begin <= seconds < end:
            raise error(f"Invalid {what}: {seconds}. {self._video.source.name} plays from {begin} up to {end}.")

    def _index_on_screen(self, seconds: float) -> int:
        header, timeline = self._video.header, self._video.timeline
        if timeline is None:
            return self._in_range(math.floor(self._frames_since_begin(seconds)))
        return timeline.index_on_screen(header.last_tick_by(seconds))

    def _count_before(self, seconds: float) -> int:
        header, timeline = self._video.header, self._video.timeline
        if timeline is None:
            return math.ceil(self._frames_since_begin(seconds))
        tick = header.last_tick_by(seconds)
        return timeline.count_before(tick if header.seconds(tick) == seconds else tick + 1)

    def _frames_since_begin(self, seconds: float) -> float:
        return (seconds - self._extent.begin) * (self._extent.rate or 0)

    def _recipe(self, width: int, height: int, rotation: int) -> Recipe:
        filters = [*turning(quarter_turns(rotation)), *self._filters]
        # torchcodec has a faster route for these frames, on which a full-range tag has no effect.
        only_resized = len(filters) == 1 and filters[0][0] == "scale"
        output_width = self._transformed_size[1] if self._transformed_size else width
        fast_route = (not filters or only_resized) and width % 32 == 0 and output_width % 32 == 0
        return Recipe((*TO_RGB, *filters), assume_limited_range=fast_route)

    def _tensor(self, pixels: Any) -> torch.Tensor:
        if self._card is None:  # NumPy moves an axis several times faster.
            return torch.from_numpy(pixels.swapaxes(-1, -2).swapaxes(-2, -3) if self._channels_first else pixels)
        data = torch.from_numpy(pixels).to(self._card)
        return data.movedim(-1, -3) if self._channels_first else data

    def _frame(self, frames: Frames) -> Frame:
        return Frame(self._tensor(frames.pixels[0]), frames.starts[0], frames.durations[0])

    def _batch(self, indices: Sequence[int]) -> FrameBatch:
        if indices:
            frames = self._video.read(indices, self._recipe)
        else:
            size = self._transformed_size or upright_size(self._video)
            frames = Frames(np.empty((0, *size, 3), np.uint8), np.empty(0), np.empty(0))
        return FrameBatch(self._tensor(frames.pixels), *map(torch.from_numpy, frames[1:]))
