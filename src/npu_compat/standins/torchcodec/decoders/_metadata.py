"""What torchcodec reports of a stream, and how it fills in what a header leaves out."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from npu_compat.video.audio import Audio
from npu_compat.video.frames import Video
from npu_compat.video.pixels import quarter_turns
from npu_compat.video.track import Header

from .._frame import Record

# FFmpeg's names for the code points of ITU-T H.273, which PyAV gives as numbers. A dash has no name.
_PRIMARIES = "reserved bt709 - reserved bt470m bt470bg smpte170m smpte240m film bt2020 smpte428 smpte431 smpte432"
_MATRICES = (
    "gbr bt709 - reserved fcc bt470bg smpte170m smpte240m ycgco bt2020nc bt2020c smpte2085 chroma-derived-nc "
    "chroma-derived-c ictcp"
)
_TRANSFERS = (
    "reserved bt709 - reserved bt470m bt470bg smpte170m smpte240m linear log100 log316 iec61966-2-4 bt1361e "
    "iec61966-2-1 bt2020-10 bt2020-12 smpte2084 smpte428 arib-std-b67"
)


@dataclass(repr=False)
class StreamMetadata(Record):
    duration_seconds_from_header: float | None
    begin_stream_seconds_from_header: float | None
    bit_rate: float | None
    codec: str | None
    stream_index: int
    duration_seconds: float | None
    begin_stream_seconds: float | None


@dataclass(repr=False)
class VideoStreamMetadata(StreamMetadata):
    """The size is that of the upright picture. What comes from the content is None in approximate mode."""

    begin_stream_seconds_from_content: float | None
    end_stream_seconds_from_content: float | None
    width: int | None
    height: int | None
    num_frames_from_header: int | None
    num_frames_from_content: int | None
    average_fps_from_header: float | None
    pixel_aspect_ratio: Fraction | None
    rotation: float | None
    color_primaries: str | None
    color_space: str | None
    color_transfer_characteristic: str | None
    pixel_format: str | None
    end_stream_seconds: float | None
    num_frames: int | None
    average_fps: float | None


@dataclass(repr=False)
class AudioStreamMetadata(StreamMetadata):
    sample_rate: int | None
    num_channels: int | None
    sample_format: str | None


class Extent(NamedTuple):
    """A video's length in frames and seconds, and its average frame rate."""

    frames: int
    begin: float
    end: float
    duration: float
    rate: float | None

    @classmethod
    def of(cls, video: Video) -> Extent:
        header, picture, timeline = video.header, video.picture, video.timeline
        rate = picture.base_rate
        if timeline is not None:
            begin, end = header.seconds(timeline.begin), header.seconds(timeline.end)
            return cls(len(timeline), begin, end, end - begin, len(timeline) / (end - begin) if end > begin else rate)
        if header.duration is not None:
            duration = header.seconds(header.duration)
        else:
            duration = picture.frames / rate if picture.frames and rate else header.file_seconds
        if duration is None or rate is None:
            raise ValueError(f"The header of {video.source.name} gives no duration or rate. Use seek_mode='exact'.")
        begin = header.seconds(header.start or 0)
        return cls(picture.frames or int(rate * duration), begin, begin + duration, duration, rate)


def upright_size(video: Video) -> tuple[int, int]:
    """Height and width."""
    height, width = video.picture.height, video.picture.width
    return (width, height) if quarter_turns(video.rotation) % 2 else (height, width)


def _name(names: str, code: int) -> str | None:
    name = dict(enumerate(names.split())).get(code, "-")
    return None if name == "-" else name


def _from_header(header: Header) -> dict[str, Any]:
    return {
        "duration_seconds_from_header": None if header.duration is None else header.seconds(header.duration),
        "begin_stream_seconds_from_header": None if header.start is None else header.seconds(header.start),
        "bit_rate": header.bit_rate,
        "codec": header.codec,
        "stream_index": header.index,
    }


def describe_video(video: Video, extent: Extent) -> VideoStreamMetadata:
    picture, scanned = video.picture, video.timeline is not None
    height, width = upright_size(video)
    return VideoStreamMetadata(
        **_from_header(video.header),
        duration_seconds=extent.duration,
        begin_stream_seconds=extent.begin,
        begin_stream_seconds_from_content=extent.begin if scanned else None,
        end_stream_seconds_from_content=extent.end if scanned else None,
        width=width,
        height=height,
        num_frames_from_header=picture.frames,
        num_frames_from_content=extent.frames if scanned else None,
        average_fps_from_header=picture.base_rate,
        pixel_aspect_ratio=picture.pixel_aspect,
        rotation=float(video.rotation) or None,
        color_primaries=_name(_PRIMARIES, picture.primaries),
        color_space=_name(_MATRICES, picture.matrix),
        color_transfer_characteristic=_name(_TRANSFERS, picture.transfer),
        pixel_format=picture.pixel_format,
        end_stream_seconds=extent.end,
        num_frames=extent.frames,
        average_fps=extent.rate,
    )


def describe_audio(audio: Audio) -> AudioStreamMetadata:
    stated = _from_header(audio.header)
    return AudioStreamMetadata(
        **stated,
        duration_seconds=stated["duration_seconds_from_header"] or audio.header.file_seconds,
        begin_stream_seconds=stated["begin_stream_seconds_from_header"] or 0.0,
        sample_rate=audio.stream_rate,
        num_channels=audio.stream_channels,
        sample_format=audio.sample_format,
    )
