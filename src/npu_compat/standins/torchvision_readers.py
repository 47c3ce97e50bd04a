"""The readers that torchvision had up to 0.25, with its "pyav" backend. As there, frames are not turned upright."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np
import torch

from npu_compat.video.cursor import Cursor, Decoded
from npu_compat.video.forks import PerProcess
from npu_compat.video.notices import warn
from npu_compat.video.pixels import Converter
from npu_compat.video.source import Address, Source, source_of
from npu_compat.video.timeline import Timeline
from npu_compat.video.track import Track, naming_errors

_Timed = tuple[int, Any]  # A timestamp in ticks, and a frame.


def set_video_backend(backend: str) -> None:
    """Accept "pyav". The others were absent from torchvision's wheels too."""
    if backend in ("video_reader", "cuda"):
        raise RuntimeError(f"The {backend} video backend is not available. Use 'pyav'.")
    if backend != "pyav":
        raise ValueError(f"Invalid video backend {backend!r}. Use 'pyav'.")


def get_video_backend() -> str:
    return "pyav"


def _source(given: Any) -> Source:
    # By name, so that closing the container closes the file.
    return Address(os.fspath(given)) if isinstance(given, str | os.PathLike) else source_of(given)


def _stream_indices(source: Source) -> dict[str, list[int]]:
    with source.open() as container:
        return {kind: [stream.index for stream in getattr(container.streams, kind)] for kind in ("video", "audio")}


def _play(track: Track, pts: int | None) -> Iterator[_Timed]:
    """The frames from the keyframe at or before `pts`, or from the start."""
    track.codec.thread_type = "SLICE"  # Frame threads can lose the error at the end of a truncated file.
    if track.stream.type == "audio":
        if pts is not None:
            track.container.seek(pts, stream=track.stream)
        return ((frame.pts, frame) for frame in track.frames())
    frames = Cursor(track, None, at_start=True).play_from_key_before(pts or 0)
    return _warning_of_damage(frames, track.source.name)


def _warning_of_damage(frames: Iterator[Decoded], name: str) -> Iterator[_Timed]:
    warned = False
    for found in frames:
        if found.damaged and not warned:
            warned = True
            warn(f"{name} is damaged, so some of its frames may be wrong.")
        yield found.pts, found.frame


def _array(frame: Any, converter: Converter) -> Any:
    return converter.convert_as_pyav_does(frame) if isinstance(frame, av.VideoFrame) else frame.to_ndarray()


@contextlib.contextmanager
def _as_pyav_errors() -> Iterator[None]:
    """torchvision lets PyAV's own exceptions through."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__cause__, av.FFmpegError):
            raise error.__cause__ from None
        raise


class VideoReader:
    """Iterates over ``{"data": tensor, "pts": seconds}``. A stream is "video" or "audio", with an optional ":N"."""

    def __init__(self, src: Any, stream: str = "video", num_threads: int = 0) -> None:
        if isinstance(src, torch.Tensor):
            raise RuntimeError("VideoReader cannot read a Tensor with the pyav backend. Give it bytes.")
        if not isinstance(src, str | bytes | os.PathLike) or src == "":
            raise ValueError(f"src must be a path or bytes, not {src!r}")
        self.backend = "pyav"
        self._source, self._threads = _source(src), num_threads
        self._sought: float | None = None
        self.set_current_stream(stream)

    def set_current_stream(self, stream: str) -> bool:
        """Read another stream, from the time last sought."""
        kind, _, number = stream.partition(":")
        with _as_pyav_errors():
            indices = _stream_indices(self._source)
        if kind not in indices:
            raise ValueError(f"stream must be 'video' or 'audio', with an optional ':N', not {stream!r}")
        self._kind: Any = kind
        self._candidates, self._number = indices[kind], int(number or 0)
        self._restart()
        return True

    def seek(self, time_s: float, keyframes_only: bool = False) -> VideoReader:
        """Go to the keyframe at or before a time."""
        if not keyframes_only:
            warnings.warn("Accurate seek is not implemented for pyav backend", stacklevel=2)
        self._sought = max(float(time_s), 0.0)
        self._restart()
        return self

    def _restart(self) -> None:
        self._taken = 0
        self._state: PerProcess[tuple[Track, Iterator[_Timed], Converter]] = PerProcess()

    def _open(self) -> tuple[Track, Iterator[_Timed], Converter]:
        if self._number >= len(self._candidates):
            raise IndexError(f"{self._source.name} has no {self._kind} stream {self._number}")
        track = Track(self._source, self._kind, self._candidates[self._number], self._threads)
        pts = None if self._sought is None else round(self._sought / track.stream.time_base)
        return track, itertools.islice(_play(track, pts), self._taken, None), Converter()

    @property
    def container(self) -> Any:
        with self._state.use(self._open) as (track, _, _):
            return track.container

    def __iter__(self) -> VideoReader:
        return self

    def __next__(self) -> dict[str, Any]:
        with _as_pyav_errors(), self._state.use(self._open) as (track, frames, converter):
            try:
                found = next(frames, None)
            except av.FFmpegError as error:
                raise type(error)(error.errno or 0, error.strerror or "", self._source.name) from None
            if found is not None:
                self._taken += 1
                data = torch.from_numpy(np.array(_array(found[1], converter)))
                return {"data": data.movedim(-1, 0), "pts": float(found[0] * track.stream.time_base)}
        raise StopIteration

    def get_metadata(self) -> dict[str, Any]:
        """For each kind of stream, lists of durations and rates."""
        metadata: dict[str, Any] = {}
        with _as_pyav_errors(), self._source.open() as container:
            for stream in (*container.streams.video, *container.streams.audio):
                # Matroska states only the file's duration.
                seconds = stream.duration * stream.time_base if stream.duration else (container.duration or 0) / 1e6
                is_video = stream.type == "video"
                rate = (stream.average_rate or stream.base_rate or 0) if is_video else stream.sample_rate
                facts = metadata.setdefault(stream.type, {})
                facts.setdefault("fps" if is_video else "framerate", []).append(float(rate))
                facts.setdefault("duration", []).append(float(seconds))
        return metadata


@contextlib.contextmanager
def _only_warning() -> Iterator[None]:
    """torchvision's functions return what they could read, even if that is nothing."""
    try:
        yield
    except RuntimeError as error:
        warn(str(error))


def _collect(track: Track, start: Any, end: Any, pts_unit: str, into: list[_Timed]) -> tuple[int, float]:
    """Add the arrays from the frame that is playing at `start` up to `end`, and return those times in ticks."""
    if pts_unit == "sec":
        per_second = 1 / track.stream.time_base
        start, end = math.floor(start * per_second), end if end == math.inf else math.ceil(end * per_second)
    playing: list[_Timed] = []
    converter = Converter()
    with naming_errors(track.source):
        # A few ticks early, as torchvision goes: the decoder's first frame of sound is not the same as a later one.
        for pts, frame in _play(track, max(int(start) - 6, 0)):
            if pts < start:
                playing = [(pts, frame)] if start > 0 else []
                continue
            if playing and pts > start:
                into.append((playing[0][0], _array(playing[0][1], converter)))
            playing = []
            if pts > end:
                break
            into.append((pts, _array(frame, converter)))
    into += [(pts, _array(frame, converter)) for pts, frame in playing]
    return start, end


def _join_sound(frames: list[_Timed], start: float, end: float) -> Any:
    samples = np.concatenate([array for _, array in frames], 1)
    first, last = frames[0][0], frames[-1][0]
    ticks_per_sample = (last - first + 1) / samples.shape[1]
    skipped = int((start - first) / ticks_per_sample) if first < start else 0
    return samples[:, skipped : int((end - last) / ticks_per_sample) if last > end else None]


def read_video(
    filename: Any,
    start_pts: float | Fraction = 0,
    end_pts: float | Fraction | None = None,
    pts_unit: str = "pts",
    output_format: str = "THWC",
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """The frames and the sound between two times, both included, with ``video_fps`` and ``audio_fps``."""
    if output_format.upper() not in ("THWC", "TCHW"):
        raise ValueError(f"output_format should be either 'THWC' or 'TCHW', got {output_format}.")
    end = math.inf if end_pts is None else end_pts
    if end < start_pts:
        raise ValueError(f"end_pts should be larger than start_pts, got start_pts={start_pts} and end_pts={end_pts}")
    source, indices = _source(filename), {}
    info: dict[str, Any] = {}
    pictures: list[_Timed] = []
    sounds: list[_Timed] = []
    with _only_warning():
        indices = _stream_indices(source)
    for index in indices.get("video", [])[:1]:
        with _only_warning():
            track = Track(source, "video", index, threads=0)
            if track.stream.average_rate:
                info["video_fps"] = float(track.stream.average_rate)
            _collect(track, start_pts, end, pts_unit, pictures)
    sound_range: tuple[float, float] = (-math.inf, math.inf)
    for index in indices.get("audio", [])[:1]:
        with _only_warning():
            track = Track(source, "audio", index)
            info["audio_fps"] = track.codec.sample_rate
            sound_range = _collect(track, start_pts, end, pts_unit, sounds)
    video = torch.from_numpy(np.stack([array for _, array in pictures]) if pictures else np.empty((0, 1, 1, 3), "u1"))
    audio = torch.from_numpy(_join_sound(sounds, *sound_range) if sounds else np.empty((1, 0), np.float32))
    return video.permute(0, 3, 1, 2) if output_format.upper() == "TCHW" else video, audio, info


def read_video_timestamps(filename: Any, pts_unit: str = "pts") -> tuple[list[Any], float | None]:
    """When each frame is shown, and the average frame rate."""
    source = _source(filename)
    with _only_warning(), naming_errors(source):
        for index in _stream_indices(source)["video"][:1]:
            track = Track(source, "video", index)
            unit, rate = track.stream.time_base if pts_unit == "sec" else 1, track.stream.average_rate
            timeline = Timeline.scan(track)
            if timeline.cut_short:
                warn(f"{source.name} is cut short.")
            times = [] if timeline.cut_short else timeline.starts.tolist()
            return [pts * unit for pts in times], float(rate) if rate else None
    return [], None
