"""When each frame of a stream is shown, from one pass over its packets. Nothing is decoded."""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_compat.video.track import Track


def lacks_presentation_times(track: Track) -> bool:
    """AVI stores only the order of decoding, so the times that FFmpeg makes up for reordered frames are wrong."""
    return "avi" in track.formats and bool(track.codec.has_b_frames)


def time_of(packet: Any, by_decoding_order: bool, track: Track) -> int:
    pts = packet.dts if by_decoding_order or packet.pts is None else packet.pts
    if pts is None:
        raise RuntimeError(
            f"{track.source.name} has no timestamps. Put it in a container: ffmpeg -r FPS -i FILE -c copy FILE.mp4"
        )
    return int(pts)


class Timeline:
    """Frames in the order shown. `keys` also holds the keyframes that an edit list hides, since decoding needs them."""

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
        for packet in track.container.demux(track.stream):
            pts = packet.pts
            if pts is None or by_decoding_order:
                if not packet.size:
                    continue
                pts = time_of(packet, by_decoding_order, track)
            if packet.is_keyframe:
                keys.append(pts)
            if not packet.is_discard:
                starts.append(pts)
                durations.append(packet.duration or 0)
        if list(keys) != sorted(keys):
            warnings.warn(
                f"npu_compat: the timestamps of {track.source.name} run backwards, as when recordings are joined byte "
                "for byte, so its frames may come out of order. Join them with ffmpeg's concat demuxer.",
                RuntimeWarning,
                stacklevel=1,
            )
        return cls(starts, durations, keys)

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

    def key_for(self, pts: int) -> int | None:
        """The keyframe from which decoding reaches every frame with this timestamp."""
        position = int(self.keys.searchsorted(pts, "right"))
        if position and self.keys[position - 1] == pts and self.count_before(pts + 1) - self.count_before(pts) > 1:
            position = int(self.keys.searchsorted(pts)) or 1
        return int(self.keys[position - 1]) if position else None

    def key_indices(self) -> list[int]:
        """The indices of the keyframes that are shown."""
        return list(map(int, self.starts.searchsorted(np.intersect1d(self.keys, self.starts))))
