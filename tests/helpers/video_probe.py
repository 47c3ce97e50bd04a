"""Asks a video library many questions and records its answers. Run as a script, it asks the real libraries."""

import dataclasses
import importlib
import io
import pickle
import sys
import types
import warnings
from pathlib import Path

import torch

SCATTERED = [37, 2, 2, -1, 12, 11, 0, 25, 24, 23, 35, 36]


@dataclasses.dataclass
class Raised:
    kind: str


def _plain(value):
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return dict(enumerate(map(_plain, value)))
    if isinstance(value, torch.Tensor):
        return value.numpy().copy()
    return value.asnumpy() if hasattr(value, "asnumpy") else value


def _ask(make, **questions):
    """Each question goes to an object of its own, so that no answer depends on an earlier one."""
    answers = {}
    for name, question in questions.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                answers[name] = _plain(question(make()))
            except Exception as error:
                answers[name] = Raised(type(error).__name__)
    return answers


def _times(decoder, *shares):
    return [decoder.metadata.begin_stream_seconds + share * decoder.metadata.duration_seconds for share in shares]


def frames(path, seek_mode):
    from torchcodec.decoders import VideoDecoder

    return _ask(
        lambda: VideoDecoder(path, seek_mode=seek_mode),
        metadata=lambda d: d.metadata,
        every=lambda d: d.get_frames_in_range(0, len(d)),
        scattered=lambda d: d.get_frames_at(SCATTERED),
        singly=lambda d: [d.get_frame_at(index) for index in (31, 5, 34)],
        stepped=lambda d: d[3:40:7],
        none=lambda d: d[5:5],
        played_at=lambda d: [d.get_frame_played_at(time) for time in _times(d, 0.61, 0, 0.213)],
        played_at_many=lambda d: d.get_frames_played_at(_times(d, 0.61, 0, 0.213, 0.957)),
        played_in_range=lambda d: d.get_frames_played_in_range(*_times(d, 0.11, 0.322)),
        at_another_rate=lambda d: d.get_frames_played_in_range(*_times(d, 0.11, 0.72), fps=7),
    )


def arguments(path):
    from torchcodec import samplers, transforms
    from torchcodec.decoders import VideoDecoder

    def with_options(**options):
        return lambda d: [(made := VideoDecoder(path, **options))[4:6], made[2:2], made.metadata.width]

    def seeded(question):
        return lambda d: [torch.manual_seed(3), question(d)][1]

    def sampled(name, **options):
        return seeded(lambda d: getattr(samplers, f"clips_at_{name}")(d, num_frames_per_clip=4, **options))

    return _ask(
        lambda: VideoDecoder(path),
        strides=lambda d: [d[0].stride(), d[:2].stride(), d.get_frames_at([1, 0]).data.stride()],
        printed=lambda d: [repr(d.get_frame_at(1)), repr(d.get_frames_at([1])), str(d.cpu_fallback)],
        keys=lambda d: d._get_key_frame_indices(),
        all_frames=lambda d: d.get_all_frames(fps=4),
        backwards=lambda d: d[::-1],
        reversed_range=lambda d: d[9:3],
        zero_step=lambda d: d[::0],
        fractional_index=lambda d: d.get_frame_at(1.5),
        fractional_indices=lambda d: d.get_frames_at([1.0, 2.0]),
        fractional_tensor=lambda d: d.get_frames_at(torch.tensor([1.7, 2.0])),
        tensor_index=lambda d: d.get_frame_at(torch.tensor(3)),
        tensor_key=lambda d: d[torch.tensor(3)],
        list_key=lambda d: d[[1, 2]],
        range_of_indices=lambda d: d.get_frames_at(range(3)),
        no_indices=lambda d: d.get_frames_at(torch.tensor([])),
        no_times=lambda d: d.get_frames_played_at([]),
        words_for_times=lambda d: d.get_frames_played_at(["soon"]),
        not_a_time=lambda d: d.get_frame_played_at(float("nan")),
        bad_rate=lambda d: d.get_all_frames(fps=0),
        channels_last=with_options(dimension_order="NHWC"),
        threads=with_options(num_ffmpeg_threads=3),
        no_threads=with_options(num_ffmpeg_threads=None),
        absent_stream=with_options(stream_index=5),
        bad_device=with_options(device="abacus"),
        meta_device=with_options(device="meta"),
        bad_mappings=with_options(custom_frame_mappings="{}"),
        resized=with_options(transforms=[transforms.Resize((32, 64))]),
        enlarged=with_options(transforms=[transforms.Resize((150, 170))]),
        cropped=with_options(transforms=[transforms.CenterCrop((33, 51)), transforms.Resize((20, 30))]),
        cropped_at_random=seeded(with_options(transforms=[transforms.RandomCrop((33, 51))])),
        cropped_too_large=with_options(transforms=[transforms.CenterCrop((500, 500))]),
        random_indices=sampled("random_indices", num_clips=3, num_indices_between_frames=2),
        regular_indices=sampled("regular_indices", num_clips=3, sampling_range_start=-9, sampling_range_end=99),
        wrapped=sampled("regular_indices", num_clips=2, sampling_range_end=59, policy="wrap"),
        refused=sampled("regular_indices", num_clips=2, sampling_range_end=59, policy="error"),
        random_times=sampled("random_timestamps", num_clips=3),
        regular_times=sampled("regular_timestamps", seconds_between_clip_starts=0.62, sampling_range_end=9),
        late_times=sampled("random_timestamps", sampling_range_start=9),
    )


def samples(path):
    from torchcodec.decoders import AudioDecoder

    return _ask(
        lambda: AudioDecoder(path),
        metadata=lambda d: d.metadata,
        every=lambda d: d.get_all_samples(),
        ranges=lambda d: [d.get_samples_played_in_range(*span) for span in ((0.5, 0.7), (0.7, 1.25), (0.2, 0.21))],
        to_the_end=lambda d: d.get_samples_played_in_range(1.5, 99),
        none=lambda d: d.get_samples_played_in_range(0.5, 0.5),
        too_late=lambda d: d.get_samples_played_in_range(99),
        backwards=lambda d: d.get_samples_played_in_range(1, 0.5),
        resampled=lambda d: AudioDecoder(path, sample_rate=22050).get_all_samples(),
        resampled_range=lambda d: AudioDecoder(path, sample_rate=8000).get_samples_played_in_range(0.5, 1),
        mono=lambda d: AudioDecoder(path, num_channels=1).get_all_samples(),
        stereo=lambda d: AudioDecoder(Path(path).read_bytes(), num_channels=2).get_all_samples(),
        no_channels=lambda d: AudioDecoder(path, num_channels=0),
    )


def decord(path):
    from decord import VideoReader

    def after(reader, *steps):
        return [[getattr(reader, method)(place), reader.next()][1] for method, place in steps]

    return _ask(
        lambda: VideoReader(path, num_threads=1),
        facts=lambda r: [len(r), r.get_avg_fps(), r.get_key_indices()],
        times=lambda r: [r.get_frame_timestamp(range(len(r))), r.get_frame_timestamp(-2)],
        every=lambda r: r[:],
        scattered=lambda r: [r.get_batch(SCATTERED), r.next()],
        moved=lambda r: after(r, ("seek_accurate", 29), ("skip_frames", 4), ("seek", r.get_key_indices()[0])),
        resized=lambda r: VideoReader(io.BytesIO(Path(path).read_bytes()), width=64, height=40)[7],
        too_far=lambda r: r.get_batch([0, 999]),
        sought_too_far=lambda r: r.seek(999),
    )


def torchvision(path, module="npu_compat.standins.torchvision_readers"):
    def played(reader, time):
        return [next(reader.seek(time, keyframes_only=True)), next(reader)]

    return _ask(
        lambda: importlib.import_module(module),
        every=lambda m: list(m.VideoReader(path, "video")),
        sought=lambda m: played(m.VideoReader(Path(path).read_bytes()), 0.9),
        sound=lambda m: played(m.VideoReader(path, "audio:0"), 0.9),
        metadata=lambda m: m.VideoReader(path).get_metadata(),
        whole=lambda m: m.read_video(path, pts_unit="sec"),
        part=lambda m: m.read_video(path, 0.51, 1.21, "sec", "TCHW"),
        on_frames=lambda m: m.read_video(path, 1.0, 1.5, "sec"),
        in_ticks=lambda m: m.read_video(path, 600, 1800),
        backwards=lambda m: m.read_video(path, 2, 1),
        timestamps=lambda m: m.read_video_timestamps(path, "sec"),
    )


def installed(subfolder):
    """Where scripts/setup.sh put "decoders" (torchcodec, decord, torchvision 0.25) or "lerobot"."""
    import pytest

    folder = Path(sys.prefix, "real-video", subfolder)
    if not folder.is_dir():
        pytest.skip(f"scripts/setup.sh installs no {subfolder} for this stack or this processor")
    return folder


def answer(probe, *given):
    return globals()[probe](*given)


def _load_only_torchvisions_readers(folder):
    """They are plain Python, and run beside any torch. The rest of that package does not."""
    package = sys.modules["torchvision"] = types.ModuleType("torchvision")
    package.__path__, package.get_video_backend = [f"{folder}/torchvision"], lambda: "pyav"


if __name__ == "__main__":
    _load_only_torchvisions_readers(sys.argv[1])
    sys.path.insert(0, sys.argv[1])
    import video_probe  # Under this name, so that the answers unpickle.

    requests = pickle.loads(Path(sys.argv[2]).read_bytes())
    answers = {
        request: video_probe.answer(*request, *(["torchvision.io"] if request[0] == "torchvision" else []))
        for request in requests
    }
    assert not any("npu_compat" in name for name in sys.modules)
    Path(sys.argv[2]).write_bytes(pickle.dumps(answers))
