"""torchcodec's interface, where the real library is not at hand to compare with."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from torchcodec import Frame, FrameBatch, samplers, transforms
from torchcodec.decoders import AudioDecoder, VideoDecoder, set_cuda_backend
from torchcodec.encoders import AudioEncoder

import npu_compat
from npu_compat.video.cursor import Cursor
from support import on_card
from video_clips import SOUNDS, clip, number_of, numbers_of, sound


@pytest.mark.parametrize("seek_mode", ["exact", "approximate"])
def test_metadata_indices_and_times(seek_mode):
    decoder = VideoDecoder(clip("late-start.mp4"), seek_mode=seek_mode)
    metadata = decoder.metadata
    assert (metadata.width, metadata.height, metadata.codec, metadata.num_frames) == (128, 64, "h264", 60)
    assert (metadata.begin_stream_seconds, metadata.end_stream_seconds, metadata.average_fps) == (3, 5, 30)
    assert metadata.num_frames_from_content == (60 if seek_mode == "exact" else None)

    batch = decoder.get_frames_at(np.array([37, 2, 2, -1]))
    assert isinstance(batch, FrameBatch) and [number_of(item.data) for item in batch] == [37, 2, 2, 59]
    assert batch.pts_seconds.tolist() == pytest.approx([3 + index / 30 for index in (37, 2, 2, 59)])
    data, start, duration = frame = decoder.get_frame_played_at(3.51)
    assert isinstance(frame, Frame) and (number_of(data), start, duration) == (15, 3.5, 1 / 30)
    assert numbers_of(decoder[55:999:2]) == [55, 57, 59] and decoder[5:5].shape == (0, 3, 64, 128)
    assert numbers_of(decoder.get_frames_played_in_range(3.51, 3.59).data) == [15, 16, 17]
    assert numbers_of(decoder.get_all_frames(fps=2).data) == [0, 15, 30, 45]
    assert numbers_of(decoder) == list(range(60))

    for error, call, *arguments in [
        (IndexError, decoder.get_frame_at, -61),
        (IndexError, decoder.get_frame_played_at, 2.9),
        (RuntimeError, decoder.get_frames_played_at, [4, 5]),
        (ValueError, decoder.get_frames_played_in_range, 4, 5.1),
        (TypeError, decoder.__getitem__, "3"),
    ]:
        with pytest.raises(error):
            call(*arguments)


def test_results_are_the_callers_to_change():
    decoder = VideoDecoder(clip("rgb.mkv"))
    for _ in range(2):
        results = [decoder[5], *decoder.get_frames_at([5, 5]).data, decoder.get_frame_played_at(0.17).data]
        for result in results:
            assert number_of(result) == 5
            result.zero_()


def test_a_phone_clips_size_is_the_upright_one():
    decoder = VideoDecoder(clip("phone-270.mov"), dimension_order="NHWC")
    metadata = decoder.metadata
    assert (metadata.height, metadata.width, metadata.rotation) == (128, 64, -90)
    assert (metadata.color_space, metadata.color_transfer_characteristic) == ("bt2020nc", "arib-std-b67")
    assert decoder[0].shape == decoder[0:0].shape[1:] == (128, 64, 3)


def test_each_kind_of_source(tmp_path):
    class OnlyReadAndSeek:
        def __init__(self, data):
            buffer = io.BytesIO(data)
            self.read, self.seek = buffer.read, buffer.seek

    data = Path(clip("plain.mp4")).read_bytes()
    (path := tmp_path / "第 1 集: a%d.mp4").write_bytes(data)
    tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    with open(path, "rb", buffering=0) as file:
        for source in (path, str(path), f"file:{clip('plain.mp4')}", data, tensor, OnlyReadAndSeek(data), file):
            assert number_of(VideoDecoder(source)[41]) == 41
        assert not file.closed


def test_frame_mappings_take_the_place_of_the_scan():
    with av.open(clip("screen.mp4")) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size][:40]
        frames = [{"pts": p.pts, "duration": p.duration, "key_frame": int(p.is_keyframe)} for p in packets]
    decoder = VideoDecoder(clip("screen.mp4"), custom_frame_mappings=json.dumps({"frames": frames}))
    assert len(decoder) == 40 and numbers_of(decoder.get_frames_at([-1, 0, 22]).data) == [39, 0, 22]


def test_transforms_and_samplers():
    whole = VideoDecoder(clip("plain.mp4"))
    cropped = VideoDecoder(clip("plain.mp4"), transforms=[transforms.CenterCrop((20, 30))])
    assert torch.equal(cropped[9], whole[9][:, 22:42, 49:79])
    small = VideoDecoder(clip("plain.mp4"), transforms=[transforms.Resize((32, 96))])
    clips = samplers.clips_at_regular_indices(small, num_clips=2, num_frames_per_clip=3, num_indices_between_frames=2)
    assert clips.data.shape == (2, 3, 3, 32, 96) and list(map(numbers_of, clips.data)) == [[0, 2, 4], [55, 57, 59]]


@pytest.mark.filterwarnings("ignore:npu_compat. video is decoded on the CPU")
@pytest.mark.parametrize(("device", "index"), [("cuda", 0), ("cuda:1", 1), (torch.device("cuda", 1), 1), ("npu", 0)])
def test_frames_asked_for_on_a_gpu_arrive_on_the_card(device, index):
    expected = VideoDecoder(clip("plain.mp4"))[:3]
    with set_cuda_backend("beta"):
        decoder = VideoDecoder(clip("plain.mp4"), device=device)
    batch, single = decoder.get_frames_in_range(0, 3), decoder[2]
    on_card(batch.data, single, decoder[0:0])
    assert batch.data.device.index == index and batch.pts_seconds.is_cpu and decoder.cpu_fallback
    assert torch.equal(batch.data.cpu(), expected) and torch.equal(single.cpu(), expected[2])
    assert torch.equal((batch.data.float() / 255).cpu(), expected.float() / 255)
    assert ("cpu", "video decoding") in [(row["kind"], row["what"]) for row in npu_compat.report()["fallbacks"]]


@pytest.mark.parametrize("name", SOUNDS)
def test_samples_are_those_that_were_encoded(name):
    decoder = AudioDecoder(clip(name))
    rate, channels = decoder.metadata.sample_rate, decoder.metadata.num_channels
    whole = decoder.get_all_samples()
    assert whole.data.dtype == torch.float32 and whole.duration_seconds == pytest.approx(2, abs=0.03)
    assert np.abs(whole.data[:, :rate].numpy() - sound(rate, channels, 1)).mean() < 0.02

    if name != "opus.webm":  # Its times are rounded to milliseconds.
        for start, stop in [(1.0, 1.5), (1.5, 1.75), (0.25, 0.5), (0.5, 9)]:
            part = decoder.get_samples_played_in_range(start + whole.pts_seconds, stop + whole.pts_seconds)
            assert torch.equal(part.data, whole.data[:, round(start * rate) : round(stop * rate)]), start

    resampled = AudioDecoder(clip(name), sample_rate=8000).get_all_samples()
    assert np.abs(resampled.data[:, :8000].numpy() - sound(8000, channels, 1)).mean() < 0.02


@pytest.mark.parametrize(("form", "error"), [("wav", 1e-4), ("flac", 1e-4), ("mp3", 0.02), ("m4a", 0.02)])
def test_encoded_sound_decodes_to_itself(form, error, tmp_path):
    samples = torch.from_numpy(sound(16000, 2, 1))
    encoder = AudioEncoder(samples, sample_rate=16000)
    assert (AudioDecoder(encoder.to_tensor(form)).get_all_samples().data[:, :16000] - samples).abs().mean() < error
    encoder.to_file(tmp_path / f"sound.{form}", num_channels=1, sample_rate=8000)
    metadata = AudioDecoder(tmp_path / f"sound.{form}").metadata
    assert (metadata.num_channels, metadata.sample_rate) == (1, 8000)


def test_a_refused_encoding_leaves_the_file_as_it_was(tmp_path):
    (path := tmp_path / "sound.mp3").write_text("earlier")
    with pytest.raises(RuntimeError, match=r"sound\.mp3"):
        AudioEncoder(torch.zeros(100), sample_rate=12345).to_file(path)
    assert path.read_text() == "earlier"


@pytest.mark.parametrize("name", ["plain.mp4", "fragmented.mp4", "phone-90.mp4", "phone-180.mp4", "ntsc.mkv"])
def test_the_metadata_costs_one_decoded_frame(name, monkeypatch):
    decoder, found = VideoDecoder(clip(name)), []
    monkeypatch.setattr(Cursor, "find", lambda *place, find=Cursor.find: found.append(place) or find(*place))
    assert bool(decoder.metadata.rotation) == name.startswith("phone")
    assert decoder.metadata.width and len(found) == 1


@pytest.mark.parametrize("name", ["plain.mp4", "open-gop.mp4", "hevc.mkv", "av1.mp4", "edit-list.mp4", "vp9.webm"])
def test_a_keyframe_read_first_and_alone_is_the_same_and_so_are_the_next(name):
    every = VideoDecoder(clip(name))
    for key in every._get_key_frame_indices().tolist()[:3]:
        decoder = VideoDecoder(clip(name))
        assert torch.equal(torch.stack([decoder[key], decoder[key + 1], decoder[key]]), every[:][[key, key + 1, key]])
