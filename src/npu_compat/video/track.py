"""One stream of an open file, and what the file's header says of it."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import av

from npu_compat.video.forks import OwnsThreads
from npu_compat.video.source import Source, reason


class NoSuchStream(LookupError):
    """The file opened, but lacks the stream. Each library has an exception of its own for this."""


@contextlib.contextmanager
def naming_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise RuntimeError(f"Could not decode {source.name}: {reason(error)}") from error


@dataclass(frozen=True)
class Header:
    """Times are in ticks of the time base. Whatever the file does not state is None."""

    index: int
    codec: str
    bit_rate: int
    time_base: tuple[int, int]
    start: int | None
    duration: int | None
    file_seconds: float | None

    def seconds(self, ticks: Any) -> Any:
        # Multiplying first gives the same last bit as torchcodec, which decides the frame at a boundary.
        return ticks * float(self.time_base[0]) / self.time_base[1]

    def nearest_tick(self, seconds: float) -> int:
        ticks = seconds * self.time_base[1] / self.time_base[0]
        return int(math.copysign(math.floor(abs(ticks) + 0.5), ticks))

    def last_tick_by(self, seconds: float) -> int:
        tick = self.nearest_tick(seconds)
        return tick if self.seconds(tick) <= seconds else tick - 1


class Track(OwnsThreads):
    container: Any = None
    codec: Any = None

    def __init__(self, source: Source, kind: Literal["video", "audio"], index: int | None, threads: int = 1) -> None:
        super().__init__()
        self.source, self._kind, self._threads = source, kind, threads
        self._open(index)

    def _open(self, index: int | None) -> None:
        self.container = self.source.open()
        try:
            self.stream = self._choose(index)
        except Exception:
            self.release()
            self.source.close()
            raise
        self.codec = self.stream.codec_context
        self.codec.thread_count, self.codec.thread_type = self._threads, "AUTO"
        if hasattr(av.stream, "Discard"):
            for other in self.container.streams:
                if other is not self.stream:
                    other.discard = av.stream.Discard.all
        self.formats = frozenset(self.container.format.name.split(","))

    def _choose(self, index: int | None) -> Any:
        streams, name = self.container.streams, self.source.name
        if index is None:
            stream = streams.best(self._kind)
            if stream is None:
                raise NoSuchStream(f"{name} has no {self._kind} stream.")
        elif not 0 <= index < len(streams):
            raise NoSuchStream(f"The stream index {index} is not a valid stream: {name} has {len(streams)}.")
        elif (stream := streams[int(index)]).type != self._kind:
            raise NoSuchStream(f"The stream at index {index} of {name} is {stream.type}, not {self._kind}.")
        if stream.codec_context is None:
            raise RuntimeError(f"PyAV {av.__version__} has no decoder for stream {stream.index} of {name}")
        return stream

    def reopen(self) -> None:
        """Go back to the very start, which a seek does not reach in every format."""
        index = self.stream.index
        self.release()
        self._open(index)

    def release(self) -> None:
        if self.container is not None:
            if self.codec is not None:
                # PyAV frees a decoder while it holds the GIL, for which a busy decoding thread may wait to write a log.
                self.codec.flush_buffers()
            self.container.close()
            self.container = None

    def packets(self) -> Iterator[Any]:
        # PyAV ends with an empty packet, and the decoder would take any other empty one for the end too.
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def frames(self) -> Iterator[Any]:
        for packet in itertools.chain(self.packets(), [None]):
            yield from self.codec.decode(packet)

    def header(self) -> Header:
        stream, microseconds = self.stream, self.container.duration
        time_base = stream.time_base or Fraction(1)
        return Header(
            index=stream.index,
            codec=self.codec.codec.canonical_name,
            bit_rate=self.codec.bit_rate or 0,
            time_base=(time_base.numerator, time_base.denominator),
            start=stream.start_time,
            duration=stream.duration if (stream.duration or 0) > 0 else None,
            file_seconds=microseconds / 1e6 if (microseconds or 0) > 0 else None,
        )
