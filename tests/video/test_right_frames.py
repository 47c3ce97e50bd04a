"""Whatever the file and the order of requests, each frame is the one asked for. The pictures are the reference."""

import functools
import random

import av
import decord
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchcodec.decoders import VideoDecoder

from video_clips import KINDS, UNEVEN_TICKS, clip, number_of, numbers_of, picture, remux, write, x264

pytestmark = pytest.mark.filterwarnings("error:npu_compat:RuntimeWarning")


def requests(count):
    """Every frame backwards, then jumps of all lengths, then every frame forwards."""
    return [*reversed(range(count)), *random.Random(0).choices(range(count), k=30), *range(count)]


@pytest.mark.parametrize("name", KINDS)
def test_each_index_gives_its_own_picture(name):
    kind = KINDS[name]
    for seek_mode, threads in [("exact", 1), ("exact", 3), *[("approximate", 1)] * kind.even]:
        decoder = VideoDecoder(clip(name), seek_mode=seek_mode, num_ffmpeg_threads=threads)
        if seek_mode == "exact":
            assert len(decoder) == len(kind.numbers)
        order = requests(min(len(decoder), len(kind.numbers)))[:: 1 if threads == 1 else 4]
        found = numbers_of(decoder[index].rot90(-kind.turns, (1, 2)) for index in order)
        assert found == [kind.numbers[index] for index in order], (seek_mode, threads)


@pytest.mark.parametrize("name", KINDS)
def test_a_seek_changes_no_pixel(name):
    in_order = VideoDecoder(clip(name))[:]
    decoder = VideoDecoder(clip(name))
    for index in (41, 13, 23, 24, 11, 35):
        assert torch.equal(decoder[index], in_order[index]), index


@pytest.mark.parametrize("name", ["phone-90.mp4", "phone-270.mov", "edit-list.mp4", "hevc.ts", "av1.mp4", "xvid.avi"])
def test_decord_gives_each_index_its_own_upright_picture(name):
    kind, reader = KINDS[name], decord.VideoReader(clip(name))
    order = requests(len(kind.numbers))[::3]
    assert len(reader) == len(kind.numbers)
    found = numbers_of(np.rot90(reader[index].asnumpy(), -kind.turns) for index in order)
    assert found == [kind.numbers[index] for index in order]


@pytest.mark.parametrize("seek_mode", ["exact", "approximate"])
@pytest.mark.parametrize("name", ["screen.mp4", "screen-b-frames.mp4", "screen.webm"])
def test_a_time_gives_the_frame_on_screen_however_long_it_stays(name, seek_mode):
    decoder = VideoDecoder(clip(name), seek_mode=seek_mode)
    times = [2.5, 0.0205, 4.3, 4.35, 1.0, 5.0, 0.6, 0.34]
    expected = (np.searchsorted(UNEVEN_TICKS, np.multiply(times, 1000), "right") - 1).tolist()
    assert [number_of(decoder.get_frame_played_at(time).data) for time in times] == expected
    if seek_mode == "exact":
        assert numbers_of(decoder.get_frames_played_at(times).data) == expected
        assert decoder.metadata.duration_seconds == pytest.approx(UNEVEN_TICKS[-1] / 1000, abs=0.05)


@pytest.mark.parametrize("seek_mode", ["exact", "approximate"])
def test_times_that_matroska_rounded_up_still_name_their_frames(seek_mode):
    decoder = VideoDecoder(clip("vp9.webm"), seek_mode=seek_mode)
    assert [number_of(decoder.get_frame_played_at(index / 30).data) for index in range(59)] == list(range(59))


@functools.cache
def shared_decoder(name, seek_mode):
    return VideoDecoder(clip(name), seek_mode=seek_mode)


@given(
    st.sampled_from(["b-pyramid.mp4", "open-gop.mkv", "hevc.ts", "fragmented.mp4", "av1.mp4"]),
    st.sampled_from(["exact", "approximate"]),
    st.lists(st.lists(st.integers(0, 58), min_size=1, max_size=5), min_size=1, max_size=4),
)
def test_no_answer_depends_on_earlier_requests(name, seek_mode, batches):
    decoder = shared_decoder(name, seek_mode)
    for batch in batches:
        assert numbers_of(decoder.get_frames_at(batch).data) == batch
        time = decoder.metadata.begin_stream_seconds + (batch[-1] + 0.5) / 30
        assert number_of(decoder.get_frame_played_at(time).data) == batch[-1]


@pytest.mark.parametrize("name", ["bt709.mp4", "bt2020.mp4", "full-range.mp4", "10-bit.mp4", "full-range-narrow.webm"])
def test_colours_follow_the_streams_tags(name):
    """The reference is the standards' arithmetic, on the planes as decoded."""
    with av.open(clip(name)) as container:
        frame = next(container.decode(video=0))
    scale = 4 if "10" in frame.format.name else 1
    planes = [np.frombuffer(plane, "u2" if scale > 1 else "u1").reshape(plane.height, -1) for plane in frame.planes]
    y, u, v = planes[0][48, 2] / scale, planes[1][24, 1] / scale - 128, planes[2][24, 1] / scale - 128
    if frame.color_range != 2:
        y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    red_share, blue_share = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}.get(frame.colorspace, (0.299, 0.114))
    red, blue = y + 2 * (1 - red_share) * v, y + 2 * (1 - blue_share) * u
    green = (y - red_share * red - blue_share * blue) / (1 - red_share - blue_share)
    assert np.abs(VideoDecoder(clip(name))[0][:, 48, 2].numpy() - np.clip([red, green, blue], 0, 255)).max() <= 5


def test_frames_that_share_a_timestamp_keep_their_own_indices(tmp_path):
    remux(clip("vp9.webm"), tmp_path / "twins.webm", retime=lambda time: (time + 40) // 100 * 100)
    decoder = VideoDecoder(tmp_path / "twins.webm")
    order = requests(60)
    assert numbers_of(decoder[index] for index in order) == order


def test_a_change_of_resolution():
    decoder = VideoDecoder(clip("resized.mkv"))
    assert [(number_of(frame), frame.shape[2]) for frame in (decoder[29], decoder[30])] == [(29, 128), (30, 96)]
    with pytest.raises(RuntimeError, match=r"resolution of .*resized\.mkv changes"):
        decoder[28:32]
    batch = decord.VideoReader(clip("resized.mkv"))[28:32].asnumpy()
    assert batch.shape == (4, *picture(0, 128, 64).shape) and numbers_of(batch) == [28, 29, 30, 31]


@pytest.mark.parametrize("seek_mode", ["exact", "approximate"])
@pytest.mark.parametrize("name", ["long.mp4", "long.mkv", "long.ts"])
def test_a_long_recording_is_not_decoded_from_its_start(name, seek_mode, tmp_path, monkeypatch):
    from npu_compat.video.cursor import Cursor

    remux(long_recording(tmp_path.parent), tmp_path / name)
    decoder, packets, note = VideoDecoder(tmp_path / name, seek_mode=seek_mode), [], Cursor._note
    monkeypatch.setattr(Cursor, "_note", lambda *arguments: packets.append(note(*arguments)))
    order = [3, 1500, 1999, 700, 701, 705]
    assert numbers_of(decoder[index] for index in order) == order
    assert len(packets) < 130


@functools.cache
def long_recording(folder):
    write(folder / "recording.mp4", x264(), ticks=range(2000), rate=10, size=(48, 16))
    return folder / "recording.mp4"


@pytest.mark.parametrize("count", [1, 2, 40, 50])
@pytest.mark.parametrize(
    ("name", "encoder"),
    [("a.flv", ("flv", {"b": "900k"})), ("a.wmv", ("wmv2", {"b": "900k"})), ("h264.flv", None)],
)
def test_a_file_that_stores_no_durations_has_its_last_frame(tmp_path, name, encoder, count):
    write(tmp_path / name, encoder, ticks=range(count))
    for seek_mode in ("exact", "approximate"):
        decoder = VideoDecoder(tmp_path / name, seek_mode=seek_mode)
        frames = decoder.get_all_frames()
        assert numbers_of(frames.data) == list(range(count)) and len(decoder) == count
        assert frames.duration_seconds.tolist() == pytest.approx([1 / 30] * count, abs=0.007)
        assert number_of(decoder.get_frame_played_at(frames.pts_seconds[-1].item() + 0.02).data) == count - 1
    start, end = decord.VideoReader(str(tmp_path / name)).get_frame_timestamp(count - 1)
    assert end - start == pytest.approx(1 / 30, abs=0.007)
