"""A video of known frames, decoded as LeRobot and transformers do it."""

from __future__ import annotations

import importlib.util
import os
import sys

import torch

from npu_compat.core.extras import INSTALL_VIDEO
from npu_compat.selftest.checks.common import Setting, Yields, measure
from npu_compat.selftest.results import NotApplicable

_FRAMES, _RATE, _HEIGHT, _WIDTH = 12, 10, 48, 64


def frames(setting: Setting) -> Yields:
    if not importlib.util.find_spec("av"):
        raise NotApplicable(f"PyAV is not installed: {INSTALL_VIDEO}")
    import av
    from torchcodec.decoders import VideoDecoder

    colours = torch.tensor([[20 * index, 220 - 20 * index, 90] for index in range(_FRAMES)], dtype=torch.uint8)
    pictures = colours.view(-1, 1, 1, 3).expand(-1, _HEIGHT, _WIDTH, -1).contiguous()
    path = str(setting.folder / f"video-{os.getpid()}.mp4")
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=_RATE, options={"g": "5", "qmax": "2"})
        stream.height, stream.width, stream.pix_fmt = _HEIGHT, _WIDTH, "yuv420p"
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture.numpy(), format="rgb24")))
        container.mux(stream.encode())
    indices = [7, 0, 11, 3]
    batch = VideoDecoder(path).get_frames_at(indices=indices)
    yield measure("pixels", batch.data.to("cuda").float(), pictures[indices].permute(0, 3, 1, 2), 4e-2)
    yield measure("timestamps", batch.pts_seconds, torch.tensor(indices) / _RATE, 1e-4)
    is_ours = "npu_compat" in str(sys.modules["torchcodec"].__file__)
    yield "npu_compat's torchcodec, on PyAV" if is_ours else "the installed torchcodec"
