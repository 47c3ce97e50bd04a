"""npu_compat's stand-in for decord, over PyAV."""

import npu_compat.video  # noqa: F401  This import says what to install if PyAV is unusable.
from npu_compat.standins.table import STAND_INS

from . import bridge, logging
from . import ndarray as nd
from .base import DECORDError, DECORDLimitReachedError
from .ndarray import cpu, gpu
from .video_reader import VideoReader

__all__ = ["DECORDError", "DECORDLimitReachedError", "VideoReader", "bridge", "cpu", "gpu", "logging", "nd"]
__version__ = STAND_INS["decord"].version
