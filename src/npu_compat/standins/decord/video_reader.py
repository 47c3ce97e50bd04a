"""decord's VideoReader."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_compat.video.cards import card_for
from npu_compat.video.frames import Video
from npu_compat.video.pixels import Recipe, quarter_turns, turning
from npu_compat.video.source import source_of
from npu_compat.video.track import NoSuchStream

from .base import DECORDError
from .bridge import bridge_out
from .ndarray import _HOST, DECORDContext, NDArray, cpu


class VideoReader:
    """Reads upright RGB frames, height x width x 3, from a path, a URL or a binary file object.

    `fault_tol` limits how many undecodable frames decord replaces by a neighbour. Here the first is an error.
    """

    def __init__(
        self,
        uri: Any,
        ctx: DECORDContext = _HOST,
        width: int = -1,
        height: int = -1,
        num_threads: int = 0,
        fault_tol: float = -1,
    ) -> None:
        if not isinstance(ctx, DECORDContext):
            raise AssertionError(f"ctx must be decord.cpu() or decord.gpu(), not {ctx!r}")
        if ctx != cpu(ctx.device_id):
            card_for(f"npu:{ctx.device_id}")
        source = source_of(uri.read() if hasattr(uri, "read") else uri)
        if isinstance(name := getattr(uri, "name", None), str) and hasattr(uri, "read"):
            source.name = name
        try:
            self._video = Video(source, threads=num_threads)
        except NoSuchStream as error:
            raise DECORDError(f"ERROR cannot find video stream: {error}") from None
        except RuntimeError as error:
            raise RuntimeError(f"Error reading {source.name}: {error}") from error
        assert self._video.timeline is not None
        self._timeline = self._video.timeline
        if self._timeline.cut_short or not len(self._timeline):
            raise DECORDError(f"{source.name} is cut short: {len(self._timeline)} of its frames are there.")
        self._ctx, self._width, self._height = ctx, int(width), int(height)
        self._position = 0

    def __len__(self) -> int:
        return len(self._timeline)

    def __getitem__(self, idx: Any) -> Any:
        if isinstance(idx, slice):
            return self.get_batch(range(len(self))[idx])
        (self._position,) = self._in_range([operator.index(idx)]).tolist()
        return self.next()

    def next(self) -> Any:
        """The frame after the last one read, or the one sought."""
        if self._position >= len(self):
            raise StopIteration
        return bridge_out(NDArray(self._read([self._position])[0], self._ctx))

    def get_batch(self, indices: Any) -> Any:
        """The frames at these indices, which may repeat and may count from the end."""
        return bridge_out(NDArray(self._read(self._in_range(indices).ravel().tolist()), self._ctx))

    def get_frame_timestamp(self, idx: Any) -> Any:
        """When frames start and stop, as float32 seconds from the start of the stream."""
        indices = self._in_range(range(len(self))[idx] if isinstance(idx, slice) else idx)
        header = self._video.header
        starts = self._timeline.starts[indices] - (self._timeline.begin if header.start is None else header.start)
        return header.seconds(np.stack([starts, starts + self._timeline.durations[indices]], -1)).astype(np.float32)

    def get_key_indices(self) -> list[int]:
        return sorted({0, *self._timeline.key_indices()})

    def get_avg_fps(self) -> float:
        picture = self._video.picture
        return picture.average_rate or picture.base_rate or float("nan")

    def seek(self, pos: int) -> None:
        """Go to the keyframe nearest to `pos` in the direction of travel. `seek_accurate` goes to `pos` itself."""
        previous = self._position
        self.seek_accurate(pos)
        if pos != previous:
            keys = self.get_key_indices()
            onward = pos > previous and pos <= keys[-1]
            self._position = keys[bisect.bisect_left(keys, pos) if onward else bisect.bisect_right(keys, pos) - 1]

    def seek_accurate(self, pos: int) -> None:
        if not 0 <= pos < len(self):
            raise AssertionError(f"Cannot seek to frame {pos}: {self._video.source.name} has {len(self)} frames.")
        self._position = int(pos)

    def skip_frames(self, num: int = 1) -> None:
        if num <= 0:
            raise AssertionError(f"The number of frames to skip must be positive, not {num}.")
        self._position = min(self._position + int(num), len(self))

    def _in_range(self, indices: Any) -> Any:
        given = np.asarray(indices.tolist() if hasattr(indices, "tolist") else indices, dtype=np.int64)
        if (outside := given[(given < -len(self)) | (given >= len(self))]).size:
            raise IndexError(f"Out of bound indices: {outside}. {self._video.source.name} has {len(self)} frames.")
        return given % len(self)

    def _size(self, rotation: int) -> tuple[int, int]:
        """Height and width. They hold for the whole file, even if its resolution changes."""
        picture = self._video.picture
        height, width = (picture.height, picture.width)[:: -1 if rotation % 180 == 90 else 1]
        return (self._height if self._height > 0 else height), (self._width if self._width > 0 else width)

    def _recipe(self, _width: int, _height: int, rotation: int) -> Recipe:
        height, width = self._size(rotation)
        turns = 0 if rotation % 90 else quarter_turns(rotation)
        return Recipe((*turning(turns), ("scale", f"{width}:{height}:flags=bilinear:threads=1"), ("format", "rgb24")))

    def _read(self, indices: Sequence[int]) -> Any:
        if not indices:
            return np.empty((0, *self._size(self._video.rotation), 3), np.uint8)
        try:
            pixels = self._video.read(indices, self._recipe).pixels
        except RuntimeError as error:
            raise DECORDError(str(error)) from error
        self._position = indices[-1] + 1
        return pixels
