"""decord's and torchvision's interfaces, where the real libraries are not at hand to compare with."""

from concurrent.futures import ThreadPoolExecutor

import decord
import numpy as np
import pytest
import torch

from npu_compat.core.routes import FallbackWarning
from npu_compat.standins.torchvision_readers import VideoReader, read_video, read_video_timestamps
from support import on_card
from video_clips import clip, number_of, numbers_of


def test_decords_reader():
    reader = decord.VideoReader(clip("late-start.mp4"), ctx=decord.cpu(0))
    assert (len(reader), reader.get_avg_fps(), reader.get_key_indices()) == (60, 30, [0, 12, 24, 36, 48])
    assert reader.get_frame_timestamp(30).tolist() == pytest.approx([1, 31 / 30])
    for indices in ([41, 3, 3, -2], np.array([41.0, 3, 3, 58]), torch.tensor([41, 3, 3, 58])):
        assert numbers_of(reader.get_batch(indices).asnumpy()) == [41, 3, 3, 58]
    assert reader.get_batch([]).shape == (0, 64, 128, 3)
    assert numbers_of(frame.asnumpy() for frame in reader) == list(range(60))
    with pytest.raises(StopIteration):
        reader.next()
    for method, place, expected in [
        ("seek", 30, 24),
        ("seek", 30, 36),
        ("seek_accurate", 7, 7),
        ("skip_frames", 2, 10),
    ]:
        getattr(reader, method)(place)
        assert number_of(reader.next().asnumpy()) == expected
    assert decord.VideoReader(clip("phone-90.mp4"), width=32)[0].shape == (128, 32, 3)


def test_decords_bridge_belongs_to_the_thread_that_set_it():
    reader = decord.VideoReader(clip("plain.mp4"))
    with decord.bridge.use_torch(), ThreadPoolExecutor(1) as pool:
        assert isinstance(reader[4], torch.Tensor) and number_of(reader[4]) == 4
        assert isinstance(pool.submit(reader.next).result(), decord.nd.NDArray)
    assert number_of(torch.utils.dlpack.from_dlpack(reader[6].to_dlpack())) == 6


def test_decords_gpu_is_the_card():
    with pytest.warns(FallbackWarning, match="decoded on the CPU"):
        reader = decord.VideoReader(clip("plain.mp4"), ctx=decord.gpu(1))
    assert number_of(reader[8].asnumpy()) == 8 and repr(reader[8].ctx) == "gpu(1)"
    with decord.bridge.use_torch():
        batch = reader.get_batch([9, 2])
    on_card(batch)
    assert batch.device.index == 1 and numbers_of(batch.cpu()) == [9, 2]


@pytest.mark.parametrize("name", ["plain.mp4", "open-gop.ts", "vp9.webm"])
def test_torchvisions_reader_plays_from_the_keyframe_before(name):
    reader = VideoReader(clip(name), "video")
    begin = next(reader)["pts"]
    frames = list(reader.seek(begin + 1.5, keyframes_only=True))
    assert numbers_of(frame["data"] for frame in frames) == list(range(36, 60))
    assert frames[0]["data"].shape == (3, 64, 128) and frames[0]["pts"] == pytest.approx(begin + 1.2)
    assert reader.get_metadata()["video"]["fps"] == [30]


def test_read_video_starts_with_the_frame_that_is_playing():
    video, audio, info = read_video(clip("audio-first.mp4"), 0.51, 0.6, "sec", "TCHW")
    assert numbers_of(video) == [15, 16, 17, 18] and info == {"video_fps": 30, "audio_fps": 16000}
    assert audio.shape[0] == 2 and 0.09 <= audio.shape[1] / 16000 < 0.25
    times, rate = read_video_timestamps(clip("plain.mp4"), "sec")
    assert [time * rate for time in times] == pytest.approx(list(range(60)))
