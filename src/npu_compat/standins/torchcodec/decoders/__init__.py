"""The decoders, and their metadata."""

import contextlib
from collections.abc import Iterator

from ._audio_decoder import AudioDecoder
from ._metadata import AudioStreamMetadata, VideoStreamMetadata
from ._video_decoder import CpuFallbackStatus, VideoDecoder

__all__ = [
    "AudioDecoder",
    "AudioStreamMetadata",
    "CpuFallbackStatus",
    "SimpleVideoDecoder",
    "VideoDecoder",
    "VideoStreamMetadata",
    "set_cuda_backend",
]

SimpleVideoDecoder = VideoDecoder


@contextlib.contextmanager
def set_cuda_backend(backend: str) -> Iterator[None]:
    """Accept the name of a GPU decoder. Each one means the CPU here, which the first such decoder announces."""
    if backend.lower() not in ("nvdec", "beta", "ffmpeg"):
        raise ValueError(f"Invalid CUDA backend ({backend}). Supported values are 'nvdec', 'beta' and 'ffmpeg'.")
    yield
