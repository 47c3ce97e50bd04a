"""The stand-ins and the real libraries are asked the same questions, and must give the same answers."""

import pickle
import sys

import numpy as np
import pytest

import video_probe
from support import HELPERS, laptop_environment, python, run
from video_clips import KINDS, OTHERS, SOUNDS, clip

pytestmark = pytest.mark.xdist_group("real-video")

BAD = [name for name in OTHERS if name != "resized.mkv"]
# On these, torchcodec returns other pictures than those asked for. test_right_frames.py covers them.
TORCHCODEC_ERRS = {"intra-refresh.mp4", "negative-start.mkv", "screen-b-frames.mp4", "raw.h264", "dvd.mpg"} | {
    name for name in KINDS if name.endswith((".ts", ".avi"))
}
APPROXIMATE = "plain.mp4 ntsc.mkv late-start.mp4 edit-list.mp4 no-cues.webm screen.mp4 phone-90.mp4 hevc.mkv av1.mp4"
DECORD = (
    "plain.mp4 b-pyramid.mp4 ntsc.mkv late-start.mp4 screen.mp4 screen.webm audio-first.mp4 cover-art.mp4 phone-90.mp4 "
    "phone-180.mp4 vp9.webm mjpeg.avi bt709.mp4 full-range.mp4 full-range.webm odd-size.mp4 resized.mkv"
)
TORCHVISION = "plain.mp4 open-gop.mp4 late-start.mp4 screen.mp4 audio-first.mp4 phone-90.mp4 av1.mp4 bt2020.mp4"

REQUESTS = [
    *(("frames", name, "exact") for name in [*KINDS, *OTHERS, "pcm.wav"] if name not in TORCHCODEC_ERRS),
    *(("frames", name, "approximate") for name in APPROXIMATE.split() + BAD),
    *(("arguments", name) for name in ("plain.mp4", "phone-90.mp4")),
    *(("samples", name) for name in [*SOUNDS, "audio-first.mp4", "broadcast.ts", "plain.mp4", "text.mp4"]),
    *(("decord", name) for name in [*DECORD.split(), *BAD, "pcm.wav"]),
    *(("torchvision", name) for name in TORCHVISION.split() + BAD if name != "cut.mkv"),
]

# Answers that differ for a known reason, by file.
EXCUSED = {
    # These change with the version of FFmpeg under the real library.
    "av1.mp4": ("metadata.pixel_aspect_ratio",),
    "av1-long-gop.mkv": ("metadata.pixel_aspect_ratio",),
    "mp3.mp3": ("metadata.duration_seconds",),
    "opus.webm": ("metadata.begin_stream_seconds",),
    "surround.wav": ("resampled_range.data",),  # Where a packet begins moves the samples by under half of one.
    # During a long pause, torchcodec's get_frame_played_at gives the frame that comes after it.
    "screen.webm": ("played_at.",),
    # Of two bad indices, each library meets a different one first.
    "cut-after-index.mp4": ("scattered",),
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = video_probe.installed("decoders")
    loading = python("import torchcodec", env=laptop_environment(PYTHONPATH=folder), status=None)
    if loading.returncode:
        pytest.skip(f"the real torchcodec does not load beside this torch and FFmpeg: {loading.stderr[-300:]}")
    exchange = tmp_path_factory.mktemp("real") / "answers.pickle"
    exchange.write_bytes(pickle.dumps([(probe, clip(name), *rest) for probe, name, *rest in REQUESTS]))
    run(sys.executable, HELPERS / "video_probe.py", folder, exchange, env=laptop_environment())
    answers = pickle.loads(exchange.read_bytes())
    exchange.unlink()
    return answers


def differences(ours, theirs, place):
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        for key in ours:
            yield from differences(ours[key], theirs[key], f"{place}.{key}".lstrip("."))
    elif isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        # Pixels are equal, except that torchcodec's faster route for a lone Resize rounds otherwise.
        tolerance = 2 if place == "resized.0" else 1e-5 if ours.dtype == np.float32 else 1e-9
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            yield f"{place}: {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
        elif not np.array_equal(ours, theirs) and (error := np.abs(ours - theirs.astype(float)).max()) > tolerance:
            yield f"{place}: off by {error}"
    elif isinstance(ours, float) and isinstance(theirs, int | float):
        if abs(ours - theirs) > 1e-9:
            yield f"{place}: {ours}, not {theirs}"
    elif type(ours) is not type(theirs) or isinstance(ours, dict) or ours != theirs:
        yield f"{place}: {ours!r:.80}, not {theirs!r:.80}"


@pytest.mark.parametrize("request_", REQUESTS, ids="-".join)
def test_the_answers_are_the_same(request_, real):
    probe, name, *rest = request_
    theirs = real[(probe, clip(name), *rest)]
    if name in KINDS and probe != "samples" and name != "no-cues.webm":
        assert not isinstance(next(iter(theirs.values())), video_probe.Raised), "the real library did not open it"
    found = differences(video_probe.answer(probe, clip(name), *rest), theirs, "")
    assert [difference for difference in found if not difference.startswith(EXCUSED.get(name, ()))] == []


def test_the_real_libraries_are_left_alone(real):
    folder = video_probe.installed("decoders")
    python(f"""
        import sys
        sys.path.append({str(folder)!r})
        import npu_compat, importlib.metadata, torchcodec, decord
        assert torchcodec.__file__.startswith({str(folder)!r}) and decord.__file__.startswith({str(folder)!r})
        assert importlib.metadata.version("torchcodec") == torchcodec.__version__.partition("+")[0]
        assert len(torchcodec.decoders.VideoDecoder({clip("plain.mp4")!r})) == 60
        assert "npu_compat.video" not in sys.modules
    """)
