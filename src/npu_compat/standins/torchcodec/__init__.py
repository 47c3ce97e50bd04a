"""npu_compat's stand-in for torchcodec, over PyAV."""

import av

from npu_compat.standins.video_libraries import TORCHCODEC_VERSION

from . import decoders, encoders, samplers, transforms
from ._frame import AudioSamples, Frame, FrameBatch

__all__ = ["AudioSamples", "Frame", "FrameBatch", "decoders", "encoders", "samplers", "transforms"]
__version__ = TORCHCODEC_VERSION

# FFmpeg 4 shipped libavcodec 58, and each release since has added one.
ffmpeg_major_version = av.library_versions["libavcodec"][0] - 54
