"""torchcodec's AudioDecoder."""

from __future__ import annotations

from typing import Any

import torch

from npu_compat.video.audio import Audio
from npu_compat.video.track import NoSuchStream

from .._frame import AudioSamples
from ._inputs import read_source
from ._metadata import describe_audio


class AudioDecoder:
    """Decodes one audio stream of a path, URL, bytes, uint8 tensor or binary file object."""

    def __init__(
        self,
        source: Any,
        *,
        stream_index: int | None = None,
        sample_rate: int | None = None,
        num_channels: int | None = None,
    ) -> None:
        for name, value in (("sample_rate", sample_rate), ("num_channels", num_channels)):
            if value is not None and value <= 0:
                raise RuntimeError(f"{name} must be > 0. Got: {value}")
        try:
            self._audio = Audio(read_source(source), stream=stream_index, rate=sample_rate, channels=num_channels)
        except NoSuchStream as error:
            raise ValueError(str(error)) from None
        self.stream_index = self._audio.header.index
        self.metadata = describe_audio(self._audio)
        self._desired_sample_rate = self._audio.rate  # datasets reads it.

    def get_all_samples(self) -> AudioSamples:
        """The whole stream."""
        return self.get_samples_played_in_range()

    def get_samples_played_in_range(
        self, start_seconds: float = 0.0, stop_seconds: float | None = None
    ) -> AudioSamples:
        """The samples from `start_seconds` up to `stop_seconds`, or to the end."""
        audio, rate = self._audio, self._audio.rate
        if stop_seconds is not None and not start_seconds <= stop_seconds:
            raise ValueError(f"Invalid start seconds: {start_seconds}. It is after stop seconds ({stop_seconds}).")
        if start_seconds == stop_seconds:
            empty = torch.empty(audio.channels, 0, dtype=torch.float32, device="cpu")
            return AudioSamples(empty, max(start_seconds, 0.0), 0.0, rate)
        samples, first = audio.read(float(start_seconds), None if stop_seconds is None else float(stop_seconds))
        count = samples.shape[1]
        too_early = max(start_seconds - first, 0.0)
        too_late = 0.0 if stop_seconds is None else max(first + count / rate - stop_seconds, 0.0)
        data = torch.from_numpy(samples[:, round(too_early * rate) : count - round(too_late * rate)])
        return AudioSamples(data, max(start_seconds, first), data.shape[1] / rate, rate)
