"""The torchcodec stand-in beside the real torchcodec: CPU time with one thread, and memory.

    pip install --no-deps --target real torchcodec==0.13.0     # and FFmpeg's libraries from the system
    python benchmarks/video.py real

It needs no card. Both decoders run in this process, turn about, and each one's fastest run counts.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch

from npu_compat.standins.torchcodec.decoders import VideoDecoder as StandIn

WIDTH, HEIGHT, FRAMES = 640, 480, 600
SCATTERED = random.Random(0).sample(range(FRAMES), 64)

TASKS = {
    "all frames, as one slice": lambda decoder: decoder[:],
    "all frames, one by one": lambda decoder: sum(1 for _ in decoder),
    "64 random frames, in one call": lambda decoder: decoder.get_frames_at(SCATTERED),
    "64 random frames, one by one": lambda decoder: [decoder[index] for index in SCATTERED],
    "open and the first frame": lambda decoder: decoder[0],
    "open and a later keyframe": lambda decoder: decoder[300],
    "open and a frame between keyframes": lambda decoder: decoder[315],
    "open, metadata and that frame": lambda decoder: (decoder.metadata, decoder[315]),
}


def write_clip(path, keyframe_interval):
    """A camera panning over a textured scene."""
    rows, columns = np.mgrid[: HEIGHT + FRAMES, : WIDTH + FRAMES]
    waves = np.stack([np.sin(columns / 9) + np.cos(rows / 31), np.sin((rows + columns) / 47), np.cos(columns / 83)], -1)
    scene = (128 + 50 * waves + np.random.default_rng(0).normal(0, 6, waves.shape)).clip(0, 255).astype(np.uint8)
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "g": str(keyframe_interval), "sc_threshold": "0"}
        stream = container.add_stream("libx264", rate=30, width=WIDTH, height=HEIGHT, options=options)
        for index in range(FRAMES):
            view = scene[index // 2 : index // 2 + HEIGHT, index : index + WIDTH]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(view))))
        container.mux(stream.encode())


def write_repeated(clip, path, times):
    with av.open(str(path), "w") as made:
        for turn in range(times):
            with av.open(str(clip)) as given:
                stream = made.streams[0] if turn else made.add_stream_from_template(given.streams[0])
                shift = turn * given.streams[0].duration
                for packet in (packet for packet in given.demux() if packet.size):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    made.mux(packet)


def fastest_seconds(task, openers, seconds):
    best, runs, deadline = [float("inf")] * len(openers), 0, time.process_time() + seconds
    while runs < 10 or time.process_time() < deadline:
        runs += 1
        for position, opener in enumerate(openers):
            start = time.process_time()
            task(opener())
            best[position] = min(best[position], time.process_time() - start)
    return best


def _report_peak(decoder_class, path, pipe):
    def mebibytes(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = mebibytes("VmRSS")
    decoder = decoder_class(path)
    decoder.get_frames_at([len(decoder) * part // 8 + 7 for part in range(8)])
    pipe.send(mebibytes("VmHWM") - before)


def peak_mebibytes(decoder_class, path):
    """In a fork, so that one measurement does not leave memory for the next."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_report_peak, args=(decoder_class, path, sender))
    child.start()
    sender.close()
    child.join()
    return receiver.recv()


def handles_left_open(path, clips):
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(clips):
        StandIn(path, seek_mode="approximate")[0]
    return len(os.listdir("/proc/self/fd")) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("real", help="the folder in which the real torchcodec is installed")
    parser.add_argument("--keyframe-interval", type=int, default=30)
    parser.add_argument("--seek-mode", choices=["exact", "approximate"], default="exact")
    parser.add_argument("--seconds", type=float, default=3, help="CPU time to spend on each row")
    options = parser.parse_args()
    sys.path.insert(0, options.real)
    torchcodec = importlib.import_module("torchcodec")
    if not Path(torchcodec.__file__).resolve().is_relative_to(Path(options.real).resolve()):
        parser.error(f"{options.real} holds no torchcodec that loads")
    real = torchcodec.decoders.VideoDecoder
    torch.set_num_threads(1)
    print(f"torchcodec {torchcodec.__version__} on FFmpeg {torchcodec.ffmpeg_major_version}; PyAV {av.__version__}\n")

    with tempfile.TemporaryDirectory() as folder:
        clip, long_clip = Path(folder, "clip.mp4"), Path(folder, "long.mp4")
        write_clip(clip, options.keyframe_interval)
        write_repeated(clip, long_clip, 60)
        print("| Peak memory for 8 frames | torchcodec, MiB | Stand-in, MiB |\n|---|---:|---:|")
        for path, frames in ((clip, FRAMES), (long_clip, FRAMES * 60)):
            name = f"of {frames:,}, in {path.stat().st_size / 2**20:.0f} MiB"
            print(f"| {name} | {peak_mebibytes(real, path):.0f} | {peak_mebibytes(StandIn, path):.0f} |")

        openers = [functools.partial(opener, clip, seek_mode=options.seek_mode) for opener in (real, StandIn)]
        if not torch.equal(*(opener().get_frames_at(SCATTERED).data for opener in openers)):
            sys.exit("The two decoders give different pixels.")
        print("\n| Task, including the open | torchcodec, ms | Stand-in, ms | Ratio |\n|---|---:|---:|---:|")
        for name, task in TASKS.items():
            theirs, ours = fastest_seconds(task, openers, options.seconds)
            print(f"| {name} | {theirs * 1e3:.1f} | {ours * 1e3:.1f} | {ours / theirs:.2f} |", flush=True)
        print(f"\nFile handles left open after 2,000 clips: {handles_left_open(clip, 2000)}")


if __name__ == "__main__":
    main()
