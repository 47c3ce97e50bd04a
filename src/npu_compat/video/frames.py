"""A video stream whose frames can be read in any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from npu_compat.video.cursor import Cursor, Decoded, is_rounding_gap
from npu_compat.video.forks import PerProcess
from npu_compat.video.notices import warn
from npu_compat.video.pixels import Converter, Recipe
from npu_compat.video.source import Source
from npu_compat.video.timeline import Timeline
from npu_compat.video.track import Track, naming_errors

# Chooses the conversion from a frame's width, its height and the stream's rotation in degrees.
RecipeFor = Callable[[int, int, int], Recipe]


@dataclass(frozen=True)
class PictureHeader:
    """The size is before rotation. Colours are FFmpeg's enumeration values."""

    width: int
    height: int
    frames: int | None
    base_rate: float | None
    average_rate: float | None
    pixel_aspect: Fraction
    pixel_format: str | None
    primaries: int
    matrix: int
    transfer: int

    @classmethod
    def of(cls, track: Track) -> PictureHeader:
        stream, codec = track.stream, track.codec
        aspect = codec.sample_aspect_ratio
        return cls(
            width=codec.width,
            height=codec.height,
            frames=stream.frames or None,
            base_rate=float(stream.base_rate) if stream.base_rate else None,
            average_rate=float(stream.average_rate) if stream.average_rate else None,
            pixel_aspect=Fraction(aspect.numerator, aspect.denominator) if aspect else Fraction(0),
            pixel_format=codec.format.name if codec.format else None,
            primaries=codec.color_primaries,
            matrix=codec.colorspace,
            transfer=codec.color_trc,
        )


class Frames(NamedTuple):
    """Count x height x width x 3 bytes, and each frame's time and duration in seconds."""

    pixels: Any
    starts: Any
    durations: Any


class Video:
    """With a timeline, an index names one frame. Without, it names a time, reckoned from the header's frame rate."""

    def __init__(
        self, source: Source, *, stream: int | None = None, threads: int = 1, timeline: Timeline | bool = True
    ) -> None:
        """`timeline` is one made earlier, or says whether to scan the file for one."""
        self.source, self._threads = source, threads
        track = Track(source, "video", stream, threads)
        self.header, self.picture = track.header(), PictureHeader.of(track)
        # The length in an FLV or WMV header is rounded and includes the start time, so it miscounts the frames.
        if timeline is False and track.formats & {"flv", "asf"}:
            timeline = True
        with naming_errors(source):
            self.timeline = Timeline.scan(track) if timeline is True else None if timeline is False else timeline
        # Only MP4 and Matroska store a rotation, and PyAV reports it only on a decoded frame.
        self._rotation: int | None = None if track.formats & {"mov", "matroska"} else 0
        self._last_read: tuple[int, int, int] | None = None
        self._warned: set[str] = set()
        self._state = PerProcess((Cursor(track, self.timeline, at_start=timeline is not True), Converter()))

    def _open(self) -> tuple[Cursor, Converter]:
        track = Track(self.source, "video", self.header.index, self._threads)
        return Cursor(track, self.timeline, at_start=True), Converter()

    @property
    def rotation(self) -> int:
        """Degrees anticlockwise. Asking before any frame has been read decodes the first."""
        if self._rotation is None:
            try:
                with self._state.use(self._open) as (cursor, _), naming_errors(self.source):
                    first = cursor.find((self.header.start or 0) if self.timeline is None else self.timeline.begin)
            except RuntimeError:  # A damaged first frame raises when it is read. Later frames may be sound.
                return 0
            self._rotation = first.frame.rotation if first else 0
        return self._rotation

    def read(self, indices: Sequence[int], recipe_for: RecipeFor) -> Frames:
        """The frames at one or more indices that are in range. Each is decoded once, in the file's order."""
        pixels, starts, durations = None, np.empty(len(indices)), np.empty(len(indices))
        order, previous = sorted(range(len(indices)), key=indices.__getitem__), None
        with self._state.use(self._open) as (cursor, converter), naming_errors(self.source):
            for slot in order:
                if indices[slot] != previous:
                    previous = indices[slot]
                    found = self._find(cursor, previous, alone=len(indices) == 1)
                    image = self._convert(converter, found, recipe_for)
                if len(indices) == 1 and found.frame.format.name != "rgb24" and image.flags.c_contiguous:
                    pixels = image[None]  # The conversion made a new array, so no copy is needed.
                elif pixels is None:
                    pixels = np.empty((len(indices), *image.shape), np.uint8)
                if image.shape != pixels.shape[1:]:
                    raise RuntimeError(
                        f"The resolution of {self.source.name} changes: frame {previous} is {image.shape[:2]} but "
                        f"frame {indices[order[0]]} is {pixels.shape[1:3]}. Read them singly, or resize as you decode."
                    )
                pixels[slot] = image
                starts[slot], durations[slot] = self.header.seconds(found.pts), self.header.seconds(found.duration)
        return Frames(pixels, starts, durations)

    def read_played_at(self, seconds: float, recipe_for: RecipeFor) -> Frames:
        """The frame on screen at a time that is in range."""
        tick, timeline = self.header.last_tick_by(seconds), self.timeline
        if timeline is not None:
            index = timeline.index_on_screen(tick)
            end = timeline.starts[index] + timeline.durations[index]
            rounded = index + 1 < len(timeline) and is_rounding_gap(end, tick, timeline.starts[index + 1])
            return self.read([index + 1 if rounded else index], recipe_for)
        self._last_read = None
        with self._state.use(self._open) as (cursor, converter), naming_errors(self.source):
            found = cursor.find_on_screen(tick)
            if found is None:
                raise IndexError(self._ends_before(f"{seconds} s"))
            pixels = self._convert(converter, found, recipe_for)[None].copy()
        return Frames(pixels, *(np.array([self.header.seconds(ticks)]) for ticks in (found.pts, found.duration)))

    def _find(self, cursor: Cursor, index: int, alone: bool) -> Decoded:
        timeline = self.timeline
        found = self._estimate(cursor, index) if timeline is None else self._look_up(cursor, timeline, index, alone)
        if found is None:
            raise RuntimeError(self._ends_before(f"frame {index}"))
        return found

    def _look_up(self, cursor: Cursor, timeline: Timeline, index: int, alone: bool) -> Decoded | None:
        place = timeline.place_of(index)
        found = cursor.find(*place, alone=alone)
        if found is not None and (found.pts, found.repeat) != place:
            self._warn_once(
                "missing",
                f"frame {index} of {self.source.name} has no picture (the file is damaged, or was cut between "
                f"keyframes), so the frame at {self.header.seconds(found.pts):.3f} s takes its place.",
            )
        return found and found._replace(duration=int(timeline.durations[index]))

    def _estimate(self, cursor: Cursor, index: int) -> Decoded | None:
        rate = self.picture.base_rate or 1.0
        expected = self.header.seconds(self.header.start or 0) + index / rate
        if self._last_read is not None and self._last_read[0] == index - 1:
            found = cursor.find(self._last_read[1], self._last_read[2] + 1)
        else:
            found = cursor.find(self.header.nearest_tick(expected))
        if found is not None and abs(self.header.seconds(found.pts) - expected) * rate > 0.5:
            self._warn_once(
                "uneven",
                f"the frames of {self.source.name} are not evenly spaced: its frame rate puts frame {index} at "
                f"{expected:.3f} s, but the one found is at {self.header.seconds(found.pts):.3f} s. "
                "Indices are reliable only with seek_mode='exact'.",
            )
        self._last_read = None if found is None else (index, found.pts, found.repeat)
        return found

    def _convert(self, converter: Converter, found: Decoded, recipe_for: RecipeFor) -> Any:
        frame = found.frame
        if self._rotation is None:
            self._rotation = frame.rotation
        if found.damaged:
            self._warn_once(
                "damaged",
                f"{self.source.name} is damaged, so the frame at {self.header.seconds(found.pts):.3f} s may be wrong.",
            )
        return converter.convert(frame, recipe_for(frame.width, frame.height, self._rotation))

    def _ends_before(self, place: str) -> str:
        hint = "" if self.timeline is not None else ", or its header is inexact (seek_mode='exact' does not rely on it)"
        return f"There are no more frames left to decode in {self.source.name} before {place}: it is cut short{hint}."

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            warn(message)
            self._warned.add(kind)
