"""A bad file or argument gives an error that names it, and a doubtful frame gives a warning."""

import io
import os
import re
import warnings
from pathlib import Path

import av
import decord
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchcodec.decoders import AudioDecoder, VideoDecoder

from npu_compat.standins import torchvision_readers
from video_clips import clip, number_of, numbers_of, remux

UNREADABLE = ["missing.mp4", "empty.mp4", "text.mp4", "folder.mp4", "cut-before-index.mp4"]


@pytest.mark.parametrize("name", UNREADABLE)
@pytest.mark.parametrize("opener", [VideoDecoder, AudioDecoder, decord.VideoReader])
def test_an_unreadable_file_is_named(opener, name):
    with pytest.raises(RuntimeError, match=re.escape(clip(name))):
        opener(clip(name))


@pytest.mark.parametrize("opener", [VideoDecoder, decord.VideoReader])
def test_an_unreadable_file_object_is_named(opener):
    with open(clip("text.mp4"), "rb") as file, pytest.raises(RuntimeError, match=r"text\.mp4"):
        opener(file)


@pytest.mark.parametrize("name", UNREADABLE)
def test_torchvision_raises_pyavs_error_or_warns(name):
    with pytest.raises(av.FFmpegError, match=name):
        torchvision_readers.VideoReader(clip(name))
    with pytest.warns(RuntimeWarning, match=name):
        assert torchvision_readers.read_video(clip(name))[0].shape == (0, 1, 1, 3)


def test_a_file_without_the_stream():
    with pytest.raises(ValueError, match=r"pcm\.wav has no video"):
        VideoDecoder(clip("pcm.wav"))
    with pytest.raises(decord.DECORDError, match=r"pcm\.wav has no video"):
        decord.VideoReader(clip("pcm.wav"))
    with pytest.raises(ValueError, match=r"plain\.mp4 has no audio"):
        AudioDecoder(clip("plain.mp4"))
    with pytest.raises(ValueError, match="is audio, not video"):
        VideoDecoder(clip("audio-first.mp4"), stream_index=0)


def test_sources_of_the_wrong_kind(tmp_path):
    with open(clip("text.mp4")) as text, pytest.raises(TypeError, match="'rb'"):
        VideoDecoder(text)
    with pytest.raises(RuntimeError, match="uint8"):
        VideoDecoder(torch.zeros(9))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RuntimeError, match="not a regular file"):
        VideoDecoder(tmp_path / "pipe")


def test_a_failing_file_object_raises_its_own_error_and_the_decoder_recovers():
    class Flaky(io.BytesIO):
        failing = False

        def read(self, size):
            if self.failing:
                raise ConnectionError("the share is gone")
            return super().read(min(size, 512))

    file = Flaky(Path(clip("mjpeg.avi")).read_bytes())
    decoder = VideoDecoder(file)
    file.failing = True
    with pytest.raises(ConnectionError, match="the share is gone"):
        decoder[30]
    file.failing = False
    assert number_of(decoder[30]) == 30


@pytest.mark.parametrize("threads", [1, 4])
def test_a_truncated_file_gives_its_early_frames_only(threads):
    path = clip("cut-after-index.mp4")
    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=threads)
    with pytest.raises(RuntimeError, match="cut-after-index"):
        decoder[59]
    assert numbers_of(decoder[3:6]) == [3, 4, 5]
    with pytest.warns(RuntimeWarning, match="cut short"):
        assert len(VideoDecoder(path)) < 60
    with pytest.raises(decord.DECORDError, match="cut short"):
        decord.VideoReader(path)


def test_a_recording_that_starts_between_keyframes(tmp_path):
    remux(clip("no-b-frames.mp4"), tmp_path / "whole.ts")
    data = (tmp_path / "whole.ts").read_bytes()
    with av.open(str(tmp_path / "whole.ts")) as container:
        start = [packet.pos for packet in container.demux(video=0)][5]
    decoder = VideoDecoder(data[: 188 * 3] + data[start:])
    assert numbers_of(decoder[7:]) == list(range(12, 60))
    with pytest.warns(RuntimeWarning, match="frame 0 .* has no picture"):
        frame = decoder.get_frame_at(0)
    assert frame.pts_seconds == decoder.get_frame_at(7).pts_seconds


def test_approximate_mode_says_when_the_rate_misleads():
    with pytest.warns(RuntimeWarning, match="not evenly spaced.*exact"):
        VideoDecoder(clip("screen.mp4"), seek_mode="approximate")[50]


def test_recordings_joined_byte_for_byte():
    with pytest.warns(RuntimeWarning, match="run backwards"):
        VideoDecoder(Path(clip("hevc.ts")).read_bytes() * 2)


@given(st.sampled_from(["plain.mp4", "hevc.mp4", "b-pyramid.mp4"]), st.floats(0.3, 0.999), st.sampled_from([1, 3]))
def test_wherever_a_file_is_cut_no_frame_is_wrong_in_silence(tmp_path_factory, name, share, threads):
    path = tmp_path_factory.getbasetemp() / f"index-first-{name}"
    if not path.exists():
        remux(clip(name), path, muxer={"movflags": "faststart"})
    whole, data = VideoDecoder(path)[:], path.read_bytes()
    for seek_mode in ("exact", "approximate"):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                decoder = VideoDecoder(data[: int(len(data) * share)], seek_mode=seek_mode, num_ffmpeg_threads=threads)
                for index in range(60):
                    assert torch.equal(decoder[index], whole[index]), index
            except (RuntimeError, RuntimeWarning):
                pass


def test_damage_is_announced_for_the_frames_that_inherit_it():
    data = bytearray(Path(clip("no-b-frames.mp4")).read_bytes())
    with av.open(clip("no-b-frames.mp4")) as container:
        key = [packet for packet in container.demux(video=0) if packet.is_keyframe][1]
        data[key.pos + key.size // 2 : key.pos + key.size] = b"\xff" * (key.size - key.size // 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert numbers_of(VideoDecoder(bytes(data)).get_frames_at([11, 24]).data) == [11, 24]
    with pytest.warns(RuntimeWarning, match="is damaged"):
        VideoDecoder(bytes(data))[20]
