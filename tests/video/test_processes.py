"""Decoders across forks, pickles and threads, and what they hold on to."""

import copy
import gc
import gzip
import io
import multiprocessing
import os
import pickle
import random
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import decord
import pytest
import torch
from torchcodec.decoders import AudioDecoder, VideoDecoder
from torchcodec.encoders import AudioEncoder

from npu_compat.standins.torchvision_readers import VideoReader, read_video
from support import python
from video_clips import clip, number_of, numbers_of, write


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Many times FFmpeg's read buffer, so that a shared file offset would show."""
    path = tmp_path_factory.mktemp("large") / "large.mkv"
    write(path, ("ffv1", {"g": "4"}), size=(256, 128))
    assert path.stat().st_size > 8 * 32768
    return path


def in_forks(work, count=3):
    """Runs `work(seed)` in several forks and in this process, all at once."""
    children = [multiprocessing.get_context("fork").Process(target=work, args=(seed,)) for seed in range(count)]
    for child in children:
        child.start()
    try:
        work(count)
        for child in children:
            child.join(30)
        assert [child.exitcode for child in children] == [0] * count
    finally:
        for child in children:
            child.kill()


def reads_at_random(read):
    def work(seed):
        order = random.Random(seed).choices(range(60), k=15)
        assert numbers_of(map(read, order)) == order

    return work


@pytest.mark.parametrize("given", ["path", "deleted path", "file", "fsspec", "bytes"])
def test_a_decoder_opened_before_a_fork_works_on_both_sides(given, large, tmp_path):
    path = shutil.copy(large, tmp_path)
    with open(path, "rb") as file, pytest.importorskip("fsspec").open(path) as through_fsspec:
        source = {"file": file, "fsspec": through_fsspec, "bytes": large.read_bytes()}.get(given, path)
        decoder = VideoDecoder(source, num_ffmpeg_threads=3)
        assert number_of(decoder[7]) == 7
        if given == "deleted path":
            os.unlink(path)
        in_forks(reads_at_random(decoder.__getitem__))


@pytest.mark.parametrize("name", ["plain.mp4", "av1.mp4"])
def test_a_fork_can_use_and_drop_readers_whose_threads_it_lacks(name):
    held = [decord.VideoReader(clip(name), num_threads=4) for _ in range(2)]
    held += [VideoReader(clip(name)), AudioDecoder(clip("flac.flac"))]
    held[0][5], held[1][5], next(held[2])
    samples = held[3].get_samples_played_in_range(0, 1).data.numpy()
    held[1].cycle = held[1]

    def work(seed):
        reads_at_random(lambda index: held[0][index].asnumpy())(seed)
        assert number_of(next(held[2])["data"]) == 1
        assert (held[3].get_samples_played_in_range(0, 1).data.numpy() == samples).all()
        held.clear()
        gc.collect()

    in_forks(work, count=1)


def test_a_fork_that_exits_normally_does_not_wait_for_its_parents_threads():
    python(
        f"""
        import npu_compat, decord, os
        reader = decord.VideoReader({clip("plain.mp4")!r}, num_threads=4)
        reader[5]
        if os.fork():
            assert os.wait()[1] == 0
        """,
        timeout=60,
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_independent(duplicate, monkeypatch):
    path = Path(clip("phone-180.mp4"))
    monkeypatch.chdir(path.parent)
    with open(path, "rb") as file:
        decoders = [VideoDecoder(source) for source in (path.name, file, path.read_bytes(), io.BytesIO(file.read()))]
        monkeypatch.chdir("/")
        for decoder in decoders:
            decoder.metadata.path, expected = "added by datasets", decoder[40]
            twin = duplicate(decoder)
            assert torch.equal(twin[40], expected) and twin.metadata.path == "added by datasets"
    reader = decord.VideoReader(clip("plain.mp4"))
    reader.seek_accurate(17)
    assert number_of(duplicate(reader).next().asnumpy()) == 17


def test_a_pickled_decoder_refuses_a_file_that_was_replaced(tmp_path):
    path = shutil.copy(clip("plain.mp4"), tmp_path)
    pickled = pickle.dumps(VideoDecoder(path))
    shutil.copy(clip("b-pyramid.mp4"), path)
    with pytest.raises(RuntimeError, match="has changed"):
        pickle.loads(pickled)[3]


@pytest.mark.ranks
def test_spawned_loader_workers_receive_open_decoders():
    python(f"""
        import npu_compat, torch
        from torchcodec.decoders import VideoDecoder
        from video_clips import numbers_of
        decoder = VideoDecoder({clip("plain.mp4")!r}, num_ffmpeg_threads=2)
        decoder[9]
        loader = torch.utils.data.DataLoader(decoder, 8, num_workers=1, multiprocessing_context="spawn", timeout=200)
        assert numbers_of(torch.cat(list(loader))) == list(range(60))
    """)


def test_threads_can_share_a_decoder():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(reads_at_random(VideoDecoder(clip("plain.mp4")).__getitem__), range(4)))


def test_decoders_can_share_a_file_object(large):
    with gzip.open(io.BytesIO(gzip.compress(large.read_bytes(), 1))) as file:
        first, second = VideoDecoder(file), VideoDecoder(file)
        assert [(number_of(first[i]), number_of(second[30 + i])) for i in range(20)] == [(i, 30 + i) for i in range(20)]


def test_handles_and_threads_are_freed_without_the_garbage_collector():
    def held():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def use_each():
        VideoDecoder(path, num_ffmpeg_threads=2)[13]
        decord.VideoReader(path, num_threads=2)[13]
        AudioDecoder(path).get_samples_played_in_range(0, 0.1)
        AudioEncoder(torch.zeros(99), sample_rate=8000).to_tensor("flac")
        next(VideoReader(path))
        read_video(path, 0, 0.1, "sec")
        for bad in failing:
            try:
                VideoDecoder(bad, seek_mode="approximate")[-1]
            except (RuntimeError, ValueError):
                continue

    path, failing = clip("audio-first.mp4"), [clip("text.mp4"), clip("pcm.wav"), clip("cut-after-index.mp4")]
    use_each()
    gc.collect()
    gc.disable()
    try:
        before = held()
        for _ in range(20):
            use_each()
        after = held()
    finally:
        gc.enable()
    assert after[0] <= before[0] and after[1] <= before[1] + 2  # A thread that was joined may linger for a moment.


def test_closing_torchvisions_container_closes_the_file():
    reader, before = VideoReader(clip("plain.mp4")), len(os.listdir("/proc/self/fd"))
    next(reader)
    reader.container.close()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_only_the_frames_asked_for_are_allocated(large):
    decoder = VideoDecoder(large)
    decoder[0]
    tracemalloc.start()
    try:
        frames = decoder.get_frames_at([59, 2]).data
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert frames.untyped_storage().nbytes() == frames.numel() <= peak < 1.5 * frames.numel()


def test_a_decoder_is_dropped_or_left_at_exit_while_its_threads_write_logs():
    """torchvision makes PyAV log through Python, so each message of a decoding thread needs the GIL."""
    source = f"""
        import av.logging, logging
        from npu_compat.video.source import source_of
        from npu_compat.video.track import Track
        av.logging.set_level(av.logging.TRACE)
        logging.disable()
        for _ in range(20):
            frames = Track(source_of({str(clip("plain.mp4"))!r}), "video", None, threads=8).frames()
            next(frames)
    """
    python(source, timeout=60)
