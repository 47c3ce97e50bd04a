"""An audio stream, read as float32 samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from npu_compat.video.forks import PerProcess, free_graph
from npu_compat.video.source import Source
from npu_compat.video.track import Track, naming_errors


def layout_of(channels: int) -> Any:
    """FFmpeg's usual layout for that many channels."""
    try:
        return av.AudioLayout(f"{channels}c")
    except ValueError:
        return av.AudioLayout(f"{channels} channels")


class _Playhead:
    """Decodes forwards only: the samples of most codecs depend on all that came before, so a seek would change them."""

    def __init__(self, track: Track) -> None:
        self._track, self._header = track, track.header()
        self._frames: Iterator[Any] | None = None
        self._passed: int | None = None  # The end of the last discarded frame. Earlier samples need a reopen.

    def between(self, start: int, stop: float) -> Iterator[Any]:
        """The frames that overlap this range of ticks."""
        if self._passed is not None and start < self._passed:
            self._track.reopen()
            self._frames = self._passed = None
        if self._frames is None:
            self._frames = self._track.frames()
            self._held: list[Any] = []
        # The last frame is held over, since the next range usually begins inside it.
        for frame in itertools.chain(self._held, self._frames):
            if self._held and self._held[0] is not frame:
                self._passed = self._end_of(self._held[0])
            if frame.pts is None:
                frame.pts = self._passed or 0
            self._held = [frame]
            end = self._end_of(frame)
            if start < end and frame.pts < stop:
                yield frame
            if end >= stop:
                return

    def _end_of(self, frame: Any) -> int:
        return int(frame.pts + self._header.nearest_tick(frame.samples / frame.sample_rate))


class Audio:
    def __init__(
        self, source: Source, *, stream: int | None = None, rate: int | None = None, channels: int | None = None
    ) -> None:
        """`rate` and `channels` are those wanted; the default is the stream's own."""
        self.source = source
        track = Track(source, "audio", stream)
        self.header = track.header()
        self.stream_rate, self.stream_channels = track.codec.sample_rate, track.codec.layout.nb_channels
        self.sample_format = track.codec.format.name if track.codec.format else None
        self.rate = self.stream_rate if rate is None else rate
        self.channels = self.stream_channels if channels is None else channels
        self._state = PerProcess(_Playhead(track))

    def _open(self) -> _Playhead:
        return _Playhead(Track(self.source, "audio", self.header.index))

    def read(self, start_seconds: float, stop_seconds: float | None) -> tuple[Any, float]:
        """Channels x samples of the whole frames that overlap the range, and the time of the first sample."""
        endless = stop_seconds is None or stop_seconds == float("inf")
        stop = float("inf") if stop_seconds is None or endless else self.header.nearest_tick(stop_seconds)
        first, parts = None, []
        with self._state.use(self._open) as playhead, naming_errors(self.source):
            frames = playhead.between(self.header.nearest_tick(start_seconds), stop)
            # Recordings that were joined may change format on the way.
            for _, run in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
                head = next(run)
                first = head.pts if first is None else first
                layout = head.layout if head.layout.nb_channels == self.channels else layout_of(self.channels)
                resampler = av.AudioResampler("flt", layout, self.rate)
                try:
                    for frame in itertools.chain([head], run, [None]):
                        parts += [out.to_ndarray().reshape(-1, self.channels).T for out in resampler.resample(frame)]
                finally:
                    free_graph(resampler)
        if first is None:
            raise RuntimeError(
                f"No audio frames were decoded from {self.source.name} between {start_seconds} s and "
                f"{'its end' if endless else f'{stop_seconds} s'}."
            )
        samples = np.empty((self.channels, sum(part.shape[1] for part in parts)), np.float32)
        if parts:
            np.concatenate(parts, axis=1, out=samples)
        return samples, self.header.seconds(first)
