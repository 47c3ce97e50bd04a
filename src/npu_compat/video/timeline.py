"""When each frame of a stream is shown, from one pass over its packets. Nothing is decoded."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from fractions import Fraction
from math import inf
from typing import Any

import numpy as np

from npu_compat.video.notices import warn
from npu_compat.video.track import Track

_MAX_REORDERING = 16


def lacks_presentation_times(track: Track) -> bool:
    """AVI stores only the order of decoding, so the times that FFmpeg makes up for reordered frames are wrong."""
    return "avi" in track.formats and bool(track.codec.has_b_frames)


def time_of(packet: Any, by_decoding_order: bool) -> int | None:
    return packet.dts if by_decoding_order or packet.pts is None else packet.pts  # type: ignore[no-any-return]


def _ends_early(track: Track, last_packet_is_partial: bool) -> bool:
    """Whether an MP4 file's index lists data that the file does not have."""
    entries = getattr(track.stream, "index_entries", ())
    if "mov" not in track.formats:
        return False
    return last_packet_is_partial or (
        len(entries) > 0 and entries[len(entries) - 1].pos >= (track.container.size or inf) > 0
    )


def _ticks_per_frame(track: Track) -> int:
    return max(round(Fraction(1) / ((track.stream.average_rate or 25) * track.stream.time_base)), 1)


class Timeline:
    """Frames in the order shown. `keys` also holds the keyframes that an edit list hides, since decoding needs them."""

    cut_short = False

    def __init__(self, starts: Sequence[int], durations: Sequence[int], keys: Sequence[int]) -> None:
        unordered = np.asarray(starts, np.int64)
        order = unordered.argsort(kind="stable")
        self.starts = unordered[order]
        self.durations = np.asarray(durations, np.int64)[order]
        self.keys = np.sort(np.asarray(keys, np.int64))

    @classmethod
    def scan(cls, track: Track) -> Timeline:
        starts, durations, keys = array("q"), array("q"), array("q")
        by_decoding_order = lacks_presentation_times(track)
        untimed, last = 0, None
        for packet in track.container.demux(track.stream):
            if not packet.size:
                continue
            pts, last = packet.pts, packet
            if (pts is None or by_decoding_order) and (pts := packet.dts) is None:
                if len(starts) > _MAX_REORDERING:
                    raise RuntimeError(f"{track.source.name} has frames without timestamps. Re-encode it.")
                untimed += 1
                continue
            if packet.is_keyframe:
                keys.append(pts)
            if not packet.is_discard:
                starts.append(pts)
                durations.append(packet.duration or 0)
        if list(keys) != sorted(keys):
            warn(
                f"the timestamps of {track.source.name} run backwards, as when recordings are joined byte for byte, "
                "so its frames may come out of order. Join them with ffmpeg's concat demuxer."
            )
        if untimed:  # A raw stream, or Matroska frames from before time zero. They go first, at the usual rate.
            step = _ticks_per_frame(track)
            end = min(starts, default=untimed * step)
            starts.extend(range(end - untimed * step, end, step))
            durations.extend([step] * untimed)
        timeline = cls(starts, durations, keys)
        timeline._fill_in_durations(track)
        timeline.cut_short = _ends_early(track, last is not None and last.is_corrupt)
        if "mov" in track.formats and track.codec.has_b_frames and len(starts) and not timeline.cut_short:
            # MP4 stores the steps between decoding times, which reordering hands to the wrong frames.
            timeline.durations[:-1], timeline.durations[-1] = np.diff(timeline.starts), durations[-1]
        return timeline

    def _fill_in_durations(self, track: Track) -> None:
        """FLV and WMV store no durations, and a last frame that lasts no time would lie outside the video."""
        if len(self) and not self.durations.all():
            gaps = np.diff(self.starts)
            last = gaps[gaps > 0][-1] if gaps.any() else _ticks_per_frame(track)
            self.durations = np.where(self.durations > 0, self.durations, np.append(gaps, last))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def begin(self) -> int:
        return int(self.starts[0]) if len(self) else 0

    @property
    def end(self) -> int:
        return int((self.starts + self.durations).max()) if len(self) else 0

    def place_of(self, index: int) -> tuple[int, int]:
        """A frame's timestamp, and how many earlier frames share it."""
        pts = int(self.starts[index])
        shared = index > 0 and self.starts[index - 1] == pts
        return pts, index - int(self.starts.searchsorted(pts)) if shared else 0

    def count_before(self, pts: int) -> int:
        return int(self.starts.searchsorted(pts))

    def index_on_screen(self, tick: int) -> int:
        return self.count_before(tick + 1) - 1

    def key_for(self, pts: int) -> int | None:
        """The keyframe from which decoding reaches every frame with this timestamp."""
        position = int(self.keys.searchsorted(pts, "right"))
        if position and self.keys[position - 1] == pts and self.count_before(pts + 1) - self.count_before(pts) > 1:
            position = int(self.keys.searchsorted(pts)) or 1
        return int(self.keys[position - 1]) if position else None

    def key_indices(self) -> list[int]:
        """The indices of the keyframes that are shown."""
        return list(map(int, self.starts.searchsorted(np.intersect1d(self.keys, self.starts))))
