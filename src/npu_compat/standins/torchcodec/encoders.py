"""torchcodec's AudioEncoder, which datasets and torchaudio use wherever they find torchcodec."""

from __future__ import annotations

import io
import os
from typing import Any

import numpy as np
import torch

from npu_compat.video.audio_writer import write_audio

__all__ = ["AudioEncoder"]


class AudioEncoder:
    """Encodes channels x samples of float32, with the default codec of the format."""

    def __init__(self, samples: torch.Tensor, *, sample_rate: int) -> None:
        if not isinstance(samples, torch.Tensor):
            raise ValueError(f"Expected samples to be a Tensor, got {type(samples)}.")
        if samples.ndim not in (1, 2) or samples.dtype != torch.float32:
            raise ValueError(f"Expected 1D or 2D float32 samples, got {samples.dtype} of shape {samples.shape}.")
        if sample_rate <= 0:
            raise ValueError(f"sample_rate ({sample_rate}) must be > 0.")
        self._samples, self._sample_rate = torch.atleast_2d(samples), sample_rate

    def _write(self, target: Any, format: str | None, *wanted: int | None) -> None:
        write_audio(target, format, self._samples.detach().cpu().numpy(), self._sample_rate, *wanted)

    def to_file(
        self, dest: Any, *, bit_rate: int | None = None, num_channels: int | None = None, sample_rate: int | None = None
    ) -> None:
        """Write a file in the format of its extension."""
        self._write(os.fspath(dest), None, bit_rate, num_channels, sample_rate)

    def to_file_like(
        self,
        file_like: Any,
        format: str,
        *,
        bit_rate: int | None = None,
        num_channels: int | None = None,
        sample_rate: int | None = None,
    ) -> None:
        """Write to a binary file object."""
        self._write(file_like, format, bit_rate, num_channels, sample_rate)

    def to_tensor(
        self,
        format: str,
        *,
        bit_rate: int | None = None,
        num_channels: int | None = None,
        sample_rate: int | None = None,
    ) -> torch.Tensor:
        """The encoded bytes, as a uint8 tensor."""
        buffer = io.BytesIO()
        self._write(buffer, format, bit_rate, num_channels, sample_rate)
        return torch.from_numpy(np.frombuffer(buffer.getbuffer(), np.uint8))
