"""Small clips of the kinds that people have. Each picture spells its own number, so a wrong frame cannot pass."""

import functools
import gc
import itertools
import struct
import tempfile
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

BITS = 12
COUNT = 60
MILLISECOND = Fraction(1, 1000)


def picture(number, width, height):
    """Bars on the top half. Below, colours that change from pixel to pixel, to show up any other conversion."""
    y, x = np.mgrid[:height, :width]
    image = np.stack([x * 255 // width, (y * 9 + number * 3) % 256, (x // 5 % 2) * 200], -1).astype(np.uint8)
    image[: height // 2] = 255 * ((number >> (np.arange(width) * BITS // width)) & 1)[:, None]
    return image


def number_of(image):
    """Reads the bars of one picture, in either order of dimensions."""
    image = np.asarray(image)
    if image.shape[0] == 3:
        image = image.transpose(1, 2, 0)
    height, width, _ = image.shape
    bars = image[height // 4, (2 * np.arange(BITS) + 1) * width // (2 * BITS)].mean(axis=1)
    assert ((bars < 80) | (bars > 175)).all(), f"not a picture of a number: {bars}"
    return sum(1 << bit for bit in range(BITS) if bars[bit] > 128)


def numbers_of(images):
    return [number_of(image) for image in images]


def x264(parameters=""):
    return "libx264", {"crf": "18", "x264-params": f"keyint=12:scenecut=0:bframes=2:b-adapt=0:{parameters}"}


def x265(parameters=""):
    common = "keyint=12:min-keyint=12:scenecut=0:log-level=none:pools=none:frame-threads=1"
    return "libx265", {"crf": "18", "preset": "ultrafast", "x265-params": f"{common}:{parameters}"}


VP9 = "libvpx-vp9", {"g": "12", "crf": "20", "cpu-used": "8", "deadline": "realtime"}
AV1 = "libsvtav1", {"g": "2", "crf": "25", "preset": "12", "svtav1-params": "lp=1"}


def sound(rate, channels, seconds):
    time = np.arange(int(rate * seconds)) / rate
    return np.stack([0.4 * np.sin(2 * np.pi * (200 + 130 * n + 40 * time) * time) for n in range(channels)]).astype("f")


def _encode_sound(stream, rate, channels, seconds):
    stream.layout = layout = {1: "mono", 2: "stereo", 6: "5.1"}[channels]
    samples = sound(rate, channels, seconds)
    packets = []
    for start in range(0, samples.shape[1], 1000):
        frame = av.AudioFrame.from_ndarray(samples[:, start : start + 1000].copy(), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, start
        packets += stream.encode(frame)
    return packets + stream.encode()


def write_sound(path, codec, rate=44100, channels=2, seconds=2):
    with av.open(str(path), "w") as container:
        container.mux(_encode_sound(container.add_stream(codec, rate=rate), rate, channels, seconds))


def write(
    path,
    encoder=None,
    *,
    ticks=range(COUNT),
    rate=30,
    time_base=None,
    size=(128, 64),
    pix_fmt="yuv420p",
    muxer=None,
    with_sound=False,
    with_cover=False,
    first_number=0,
    **tags,
):
    codec, options = encoder or x264()
    time_base = time_base or 1 / Fraction(rate)
    with av.open(str(path), "w", options=muxer or {}) as container:
        audio = container.add_stream("aac", rate=16000) if with_sound else None
        if with_cover:
            cover = container.add_stream("mjpeg", rate=1, width=32, height=32, pix_fmt="yuvj420p")
            cover.disposition = av.stream.Disposition.attached_pic.value
        stream = container.add_stream(codec, rate=rate, options=options)
        (stream.width, stream.height), stream.pix_fmt = size, pix_fmt
        for name, value in {"time_base": time_base, "thread_count": 1, **tags}.items():
            setattr(stream.codec_context, name, value)
        packets = _encode_sound(audio, 16000, 2, len(ticks) / rate) if audio else []
        if with_cover:
            packets += cover.encode(av.VideoFrame.from_ndarray(picture(0, 32, 32))) + cover.encode()
        for number, tick in enumerate(ticks, first_number):
            frame = av.VideoFrame.from_ndarray(picture(number, *size))
            frame.pts, frame.time_base = tick, time_base
            packets += stream.encode(frame)
        container.mux(packets + stream.encode())


def remux(source, path, *, drop=0, retime=lambda time: time, muxer=None):
    """Copies the video's packets, less the first `drop`."""
    with av.open(str(source)) as given, av.open(str(path), "w", options=muxer or {}) as made:
        stream = made.add_stream_from_template(given.streams.video[0])
        for packet in itertools.islice((packet for packet in given.demux(video=0) if packet.size), drop, None):
            packet.pts, packet.dts = (None if time is None else retime(time) for time in (packet.pts, packet.dts))
            packet.stream = stream
            made.mux(packet)


def write_rotated(path, degrees, encoder=None, **options):
    """Sets the track's display matrix, as a phone does."""
    write(path, encoder, **options)
    data = bytearray(path.read_bytes())
    cos, sin = (round(function(np.radians(degrees)) * 65536) for function in (np.cos, np.sin))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, cos, -sin, 0, sin, cos)
    path.write_bytes(data)


def write_resized(path):
    """A call whose resolution drops half-way."""
    halves = [path.with_name(f"half-{half}.ts") for half in (0, 1)]
    write(halves[0], x264("bframes=0"), ticks=range(30))
    write(halves[1], x264("bframes=0"), ticks=range(30, 60), size=(96, 48), first_number=30)
    joined = path.with_name("joined.ts")
    joined.write_bytes(b"".join(half.read_bytes() for half in halves))
    remux(joined, path)


class Kind(NamedTuple):
    make: object
    numbers: range = range(COUNT)  # The pictures that are shown.
    turns: int = 0  # Anticlockwise quarter turns from the stored picture to the upright one.
    even: bool = True  # Whether the header's frame rate places every frame.


def kind(*arguments, even=True, **options):
    return Kind(lambda path: write(path, *arguments, **options), even=even)


def rotated(degrees, *arguments, **options):
    return Kind(lambda path: write_rotated(path, degrees, *arguments, **options), turns=degrees // 90)


UNEVEN_TICKS = np.cumsum([0] + [17] * 20 + [250] * 4 + [3000] + [33, 41] * 17).tolist()
_HLG = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}

KINDS = {
    "plain.mp4": kind(),
    "no-b-frames.mp4": kind(x264("bframes=0")),
    "b-pyramid.mp4": kind(x264("keyint=25:bframes=7:b-pyramid=normal")),
    "one-keyframe.mp4": kind(x264("keyint=infinite")),
    "open-gop.mp4": kind(x264("open-gop=1:bframes=4")),
    "open-gop.mkv": kind(x264("open-gop=1:bframes=4")),
    "open-gop.ts": kind(x264("open-gop=1:bframes=4")),
    "intra-refresh.mp4": kind(x264("intra-refresh=1:bframes=0")),
    "interlaced.mp4": kind(x264("interlaced=1")),
    "ntsc.mp4": kind(rate=Fraction(30000, 1001)),
    "ntsc.mkv": kind(rate=Fraction(30000, 1001)),
    "late-start.mp4": kind(ticks=range(90, 90 + COUNT)),
    "late-start.mkv": kind(ticks=range(90, 90 + COUNT)),
    "negative-start.mkv": kind(ticks=range(-5, COUNT - 5), muxer={"avoid_negative_ts": "disabled"}, even=False),
    "edit-list.mp4": Kind(lambda path: write(path, ticks=range(-17, COUNT - 17)), range(17, COUNT)),
    "no-edit-list.mp4": kind(muxer={"use_editlist": "0"}),
    "fragmented.mp4": kind(muxer={"movflags": "frag_keyframe+empty_moov"}),
    "no-cues.webm": kind(VP9, muxer={"live": "1"}, even=False),
    "broadcast.ts": kind(with_sound=True),
    "flash.flv": kind(),
    "raw.h264": kind(even=False),
    "screen.mp4": kind(x264("bframes=0"), ticks=UNEVEN_TICKS, time_base=MILLISECOND, even=False),
    "screen-b-frames.mp4": kind(ticks=UNEVEN_TICKS, time_base=MILLISECOND, even=False),
    "screen.webm": kind(VP9, ticks=UNEVEN_TICKS, time_base=MILLISECOND, even=False),
    "audio-first.mp4": kind(with_sound=True),
    "audio-first.mkv": kind(with_sound=True),
    "cover-art.mp4": kind(with_cover=True),
    "phone-90.mp4": rotated(90),
    "phone-180.mp4": rotated(180),
    "phone-270.mov": rotated(-90, x265(), pix_fmt="yuv420p10le", **_HLG),
    "hevc.mp4": kind(x265()),
    "hevc.mkv": kind(x265("temporal-layers=3")),
    "hevc.ts": kind(x265()),
    "av1.mp4": kind(AV1),
    "av1-long-gop.mkv": kind((AV1[0], {**AV1[1], "g": "32"})),
    "vp9.webm": kind(VP9),
    "vp8.webm": kind(("libvpx", {"g": "12", "b": "400k"})),
    "xvid.avi": kind(("mpeg4", {"g": "12", "bf": "2", "b": "400k"})),
    "h264.avi": kind(),
    "mjpeg.avi": kind(("mjpeg", {"b": "900k"}), pix_fmt="yuvj420p"),
    "dvd.mpg": kind(("mpeg2video", {"g": "12", "bf": "2", "b": "900k"})),
    "10-bit.mp4": kind(pix_fmt="yuv420p10le"),
    "bt709.mp4": kind(colorspace=1, color_primaries=1, color_trc=1, color_range=1),
    "bt2020.mp4": kind(x265(), pix_fmt="yuv420p10le", **_HLG),
    "reserved-tags.mp4": kind(colorspace=3, color_primaries=3, color_trc=3),
    "full-range.mp4": kind(pix_fmt="yuvj420p", color_range=2),
    "full-range.webm": kind(VP9, color_range=2),
    "full-range-narrow.webm": kind(VP9, color_range=2, size=(120, 64)),
    "odd-size.mp4": kind(size=(131, 49), pix_fmt="yuv444p"),
    "odd-size.webm": kind(VP9, size=(131, 49)),
    "grey.mkv": kind(("ffv1", {}), pix_fmt="gray"),
    "rgb.mkv": kind(("libx264rgb", {"g": "12"}), pix_fmt="rgb24"),
    "wide-pixels.mp4": kind(sample_aspect_ratio=Fraction(4, 3)),
}

SOUNDS = {
    "aac.m4a": ("aac",),
    "mp3.mp3": ("libmp3lame",),
    "opus.ogg": ("libopus", 48000),
    "opus.webm": ("libopus", 48000, 1),
    "flac.flac": ("flac",),
    "pcm.wav": ("pcm_s16le", 16000, 1),
    "surround.wav": ("pcm_s24le", 48000, 6),
}


def _cut(name, share, **options):
    def make(path):
        write(path, **options) if options else path.write_bytes(Path(clip(name)).read_bytes())
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])

    return make


OTHERS = {
    "resized.mkv": write_resized,
    "missing.mp4": lambda path: None,
    "empty.mp4": Path.touch,
    "text.mp4": lambda path: path.write_text("This is not a video.\n" * 200),
    "folder.mp4": Path.mkdir,
    "cut-before-index.mp4": _cut("plain.mp4", 0.5),
    "cut-after-index.mp4": _cut(None, 0.7, muxer={"movflags": "faststart"}),
    "cut.mkv": _cut("ntsc.mkv", 0.7),
}


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="clips-")


@functools.cache
def clip(name):
    """The path of a file named above. It is made once in a process, and must not be changed."""
    path = Path(_folder().name, name)
    if name in SOUNDS:
        write_sound(path, *SOUNDS[name])
    else:
        (OTHERS.get(name) or KINDS[name].make)(path)
    if name in SOUNDS or "audio" in name or name == "broadcast.ts":
        gc.collect()  # PyAV's sound encoder leaves garbage with threads, which would hang a fork that collected it.
    return str(path)
