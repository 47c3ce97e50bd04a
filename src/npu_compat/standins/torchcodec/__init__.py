"""npu_compat's stand-in for torchcodec, over PyAV."""

from npu_compat.standins.table import STAND_INS
from npu_compat.video import FFMPEG_MAJOR_VERSION

from . import decoders, encoders, samplers, transforms
from ._frame import AudioSamples, Frame, FrameBatch

__all__ = ["AudioSamples", "Frame", "FrameBatch", "decoders", "encoders", "samplers", "transforms"]
__version__ = STAND_INS["torchcodec"].version
ffmpeg_major_version = FFMPEG_MAJOR_VERSION
