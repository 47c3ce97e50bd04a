"""Finds a frame by its timestamp, decoding as little as it can.

A seek is never trusted: formats differ in where it lands, so the packets and frames that follow it are checked.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import av

from npu_compat.video.timeline import Timeline, lacks_presentation_times, time_of
from npu_compat.video.track import Track

_MAX_PENDING = 256  # More packets than any decoder holds back.


class Decoded(NamedTuple):
    pts: int
    repeat: int  # How many frames before it have the same timestamp.
    duration: int
    damaged: bool
    frame: Any


class Cursor:
    def __init__(self, track: Track, timeline: Timeline | None, *, at_start: bool) -> None:
        self.track, self._timeline = track, timeline
        self._header = track.header()
        self._by_decoding_order = lacks_presentation_times(track)
        self._delay = getattr(track.codec, "reorder_depth", 2 if self._header.codec == "h264" else 1)
        # In HEVC a "non-reference" picture may still serve a higher temporal layer.
        self._can_skip = self._header.codec == "h264" and not self._by_decoding_order
        self._packets: Iterator[Any] | None = None
        self._current: Decoded | None = None
        self._at_start = at_start

    def find(self, pts: int, repeat: int = 0, *, covering: bool = False) -> Decoded | None:
        """The first frame at or after `pts`; with `covering`, the first that ends after it. None past the end."""

        def reached(found: Decoded) -> bool:
            return (found.pts, found.repeat) >= (pts, repeat) or (covering and found.pts + found.duration > pts)

        found = self._current
        if found is None or (found.pts, found.repeat) > (pts, repeat) or self._seeking_is_shorter(found, pts):
            found = self._restart_before(pts)
        while found is not None and not reached(found):
            found = self._next(pts)
        self._current = found
        return found

    def _seeking_is_shorter(self, current: Decoded, pts: int) -> bool:
        if pts <= current.pts + 2 * current.duration:
            return False
        key = self._key_for(pts)
        if key is not None:
            return key > max(self._last_key, current.pts + 2 * current.duration)
        # With no index, either mistake costs at most the frames that are decoded anyway.
        return pts - current.pts > current.pts - self._last_key

    def _key_for(self, pts: int) -> int | None:
        if self._timeline is not None:
            return self._timeline.key_for(pts)
        entries = getattr(self.track.stream, "index_entries", None)
        if entries is None or not self.track.formats & {"mov", "matroska"}:
            return None
        position = entries.search_timestamp(pts - self._index_lag)
        # The index may end before the file does.
        return entries[position].timestamp + self._index_lag if 0 <= position < len(entries) - 1 else None

    def _restart_before(self, pts: int) -> Decoded | None:
        """Start decoding again, and return the first frame: one not after `pts`, unless the stream has none."""
        begin = self._header.start or 0
        goal, step = pts, max(self._header.nearest_tick(0.5), 1)
        if self._timeline is not None:
            key = self._timeline.key_for(pts)
            goal = begin - 2 * step if key is None else key
        if self._at_start and goal <= begin:
            goal = begin - 2 * step
        margin = 0
        while goal - margin >= begin - step or (margin == 0 and not self._at_start):
            if self._seek(goal - margin, goal):
                first = self._next(pts)
                if first is not None and first.pts <= pts:
                    return first
                goal = min(goal, self._first_key - 1)  # That keyframe does not lead to the frame.
            margin = margin * 2 or step
        if not self._at_start:
            self.track.reopen()
        self._begin(self.track.packets())
        return self._next(pts)

    def _seek(self, position: int, goal: int) -> bool:
        """Go to `position` and on to a keyframe, if there is one before `goal` is passed."""
        self._at_start = False
        try:
            self.track.container.seek(position, stream=self.track.stream)
        except av.FFmpegError:
            return False
        wanted = None if self._timeline is None else self._timeline.key_for(goal)
        packets = self.track.packets()
        for packet in packets:
            pts = time_of(packet, self._by_decoding_order, self.track)
            if packet.is_keyframe and (wanted is None or pts >= wanted):
                if pts > goal:
                    return False
                self._begin(itertools.chain([packet], packets))
                self._first_key = pts
                return True
            if packet.dts is not None and packet.dts > goal:
                return False
        return False

    def _begin(self, packets: Iterator[Any]) -> None:
        self._at_start, self._packets = False, packets
        self._ready: deque[Decoded] = deque()
        self._previous: Decoded | None = None
        self._durations: dict[int, int] = {}
        self._sent: deque[int] = deque(maxlen=self._delay + 1)
        self._last_key, self._index_lag = self._header.start or 0, 0
        self._damaged = self._skipping = False
        self.track.codec.skip_frame = "DEFAULT"
        if self._by_decoding_order and not self.track.codec.is_open:
            self.track.codec.thread_type = "SLICE"  # Frame threads would hold back more frames than `_delay`.

    def _next(self, wanted: int) -> Decoded | None:
        """The next frame, leaving out some that end before `wanted` and that no other depends on."""
        while not self._ready:
            if self._packets is None:
                return None
            packet = next(self._packets, None)
            if packet is None:
                self._packets = None
                if len(self._sent) > self._delay:
                    self._sent.popleft()
            else:
                self._note(packet, wanted)
            for frame in self.track.codec.decode(packet):
                self._receive(frame)
        return self._ready.popleft()

    def _note(self, packet: Any, wanted: int) -> None:
        pts, duration = time_of(packet, self._by_decoding_order, self.track), packet.duration or 0
        if self._by_decoding_order:
            self._sent.append(pts)
        elif packet.pts is None:
            packet.pts = pts
        self._durations[pts] = duration
        if len(self._durations) > _MAX_PENDING:
            del self._durations[next(iter(self._durations))]
        if packet.is_keyframe:
            self._last_key = pts
            if "mov" in self.track.formats and packet.dts is not None:  # Its index holds decoding times.
                self._index_lag = pts - packet.dts
        skip = self._can_skip and pts + max(duration, 1) <= wanted
        if skip != self._skipping:
            self._skipping, self.track.codec.skip_frame = skip, "NONREF" if skip else "DEFAULT"

    def _receive(self, frame: Any) -> None:
        pts = self._sent.popleft() if self._sent else frame.pts
        previous = self._previous
        if pts is None:  # A second picture in one packet.
            pts = previous.pts + previous.duration if previous else self._last_key
        # Damage spreads to the frames that are predicted from it.
        self._damaged = frame.is_corrupt or (self._damaged and not frame.key_frame)
        repeat = previous.repeat + 1 if previous and previous.pts == pts else 0
        self._previous = Decoded(pts, repeat, self._durations.get(pts, 0), self._damaged, frame)
        self._ready.append(self._previous)
