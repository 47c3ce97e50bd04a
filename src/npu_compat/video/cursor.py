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
_EVERY_FRAME = -(2**63)
_NO_TIMESTAMPS = 0x80  # AVFMT_NOTIMESTAMPS


class Decoded(NamedTuple):
    pts: int
    repeat: int  # How many frames before it have the same timestamp.
    duration: int
    damaged: bool
    frame: Any


def is_rounding_gap(end: int, tick: int, next_start: int) -> bool:
    """Matroska rounds times to milliseconds. A request in the tick that this leaves empty means the later frame."""
    return end == tick == next_start - 1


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
        self._at_start, self._is_new = at_start, True
        if timeline is None and track.container.format.flags & _NO_TIMESTAMPS:
            raise RuntimeError(f"{track.source.name} has no timestamps. Read it with seek_mode='exact', or decord.")

    def find(self, pts: int, repeat: int = 0, *, alone: bool = False) -> Decoded | None:
        """The first frame at or after this place, or None past the end. `alone` says that no other is wanted yet."""
        if alone and self._is_new and (found := self._lone_keyframe(pts, repeat)):
            return found
        self._is_new, found = False, self._current
        if found is None or (found.pts, found.repeat) > (pts, repeat) or self._seeking_is_shorter(found, pts):
            found = self._restart_before(pts, wanted=pts)
        while found is not None and (found.pts, found.repeat) < (pts, repeat):
            found = self._next(pts)
        self._current = found
        return found

    def _lone_keyframe(self, pts: int, repeat: int) -> Decoded | None:
        """Decodes one keyframe by flushing the decoder, which would otherwise wait for the frames after it."""
        self._is_new, timeline = False, self._timeline
        if timeline is None or repeat or timeline.key_for(pts) != pts or not self.track.formats & {"mov", "matroska"}:
            return None
        if not self._seek(pts, pts) or self._packets is None:
            return None
        self._packets = itertools.islice(self._packets, 1)
        found = self._next(pts)
        return found if found is not None and found.pts == pts else None

    def find_on_screen(self, tick: int) -> Decoded | None:
        """The last frame to appear by `tick`. Stated durations can be wrong, so the frame after it decides."""
        found = self._current
        if found is None or found.pts > tick or self._seeking_is_shorter(found, tick):
            found = self._restart_before(tick, wanted=_EVERY_FRAME)
        while found is not None and found.pts < tick:
            following = self._next(_EVERY_FRAME)
            if following is None:
                found = found if tick < found.pts + found.duration else None
                break
            if following.pts > tick and not is_rounding_gap(found.pts + found.duration, tick, following.pts):
                self._ready.appendleft(following)
                break
            found = following
        self._current = found
        return found

    def play_from_key_before(self, pts: int) -> Iterator[Decoded]:
        """Every frame from that keyframe on."""
        self._current, found = None, self._restart_before(pts, wanted=_EVERY_FRAME)
        while found is not None:
            yield found
            found = self._next(_EVERY_FRAME)

    def _seeking_is_shorter(self, current: Decoded, pts: int) -> bool:
        if pts <= current.pts + 2 * current.duration:
            return False
        key = self._key_for(pts)
        if key is not None:
            return key > max(self._last_key, current.pts + 2 * current.duration)
        # With no index, seek when the target is further ahead than the last keyframe is behind.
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

    def _restart_before(self, pts: int, wanted: int) -> Decoded | None:
        """Start decoding again, and return the first frame: one not after `pts`, unless the stream has none."""
        begin = self._header.start or 0
        goal, step, seekable = pts, max(self._header.nearest_tick(0.5), 1), True
        if self._timeline is not None:
            key = self._timeline.key_for(pts)
            goal, seekable = (pts, False) if key is None else (key, True)
        if self._at_start and goal <= begin:
            seekable = False
        margin = 0
        while seekable and (margin == 0 or goal - margin >= begin - step):
            if self._seek(goal - margin, goal):
                first = self._next(wanted)
                if first is not None and first.pts <= pts:
                    return first
                goal = min(goal, self._first_key - 1)  # That keyframe does not lead to the frame.
            margin = margin * 2 or step
        if not self._at_start:
            self.track.reopen()
        self._begin(self.track.packets())
        return self._next(wanted)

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
            pts = time_of(packet, self._by_decoding_order)
            if packet.is_keyframe and pts is not None and (wanted is None or pts >= wanted):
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
        self._corrupt: set[int] = set()
        self._untimed = 0
        self._sent: deque[int] = deque(maxlen=self._delay + 1)
        self._last_key, self._index_lag = self._header.start or 0, 0
        self._damaged = self._skipping = False
        self.track.codec.skip_frame = "DEFAULT"
        if self._by_decoding_order and not self.track.codec.is_open:
            self.track.codec.thread_type = "SLICE"  # Frame threads would hold back more frames than `_delay`.

    def _next(self, wanted: int) -> Decoded | None:
        """The next frame, leaving out some from before `wanted` and that no other depends on."""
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
        pts = time_of(packet, self._by_decoding_order)
        self._skip_unreferenced(self._can_skip and pts is not None and pts < wanted)
        if pts is None:
            return
        if packet.is_corrupt:  # With several threads the decoder's own error can be lost.
            self._corrupt.add(pts)
        if self._by_decoding_order:
            self._sent.append(pts)
        elif packet.pts is None:
            packet.pts = pts
        self._durations[pts] = packet.duration or 0
        if len(self._durations) > _MAX_PENDING:
            del self._durations[next(iter(self._durations))]
        if packet.is_keyframe:
            self._last_key = pts
            if "mov" in self.track.formats and packet.dts is not None:  # MP4 indexes by decoding time.
                self._index_lag = pts - packet.dts

    def _skip_unreferenced(self, skip: bool) -> None:
        if skip != self._skipping:
            self._skipping, self.track.codec.skip_frame = skip, "NONREF" if skip else "DEFAULT"

    def _receive(self, frame: Any) -> None:
        pts = self._sent.popleft() if self._sent else frame.pts
        previous = self._previous
        if pts is None and previous is not None and previous.frame.pts is not None:  # Two pictures in one packet.
            pts = previous.pts + previous.duration
        elif pts is None:  # The timeline puts frames with no timestamp first. With no timeline they are dropped.
            if self._timeline is None or self._untimed >= len(self._timeline):
                return
            pts = int(self._timeline.starts[self._untimed])
            self._untimed += 1
        # Damage spreads to the frames that are predicted from it.
        spoilt = {bad for bad in self._corrupt if bad <= pts} if self._corrupt else self._corrupt
        self._damaged = frame.is_corrupt or bool(spoilt) or (self._damaged and not frame.key_frame)
        self._corrupt -= spoilt
        repeat = previous.repeat + 1 if previous and previous.pts == pts else 0
        self._previous = Decoded(pts, repeat, self._durations.get(pts, 0), self._damaged, frame)
        self._ready.append(self._previous)
