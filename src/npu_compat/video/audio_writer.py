"""Encodes float32 samples."""

from __future__ import annotations

import io
from typing import Any

import av
import numpy as np

from npu_compat.video.audio import layout_of
from npu_compat.video.forks import free_graph
from npu_compat.video.source import reason

_BEST_FIRST = ("fltp", "flt", "dblp", "dbl", "s64p", "s64", "s32p", "s32", "s16p", "s16", "u8p", "u8")


def write_audio(
    target: Any,
    container_format: str | None,
    samples: Any,
    rate: int,
    bit_rate: int | None,
    new_channels: int | None,
    new_rate: int | None,
) -> None:
    """Write channels x samples to a path or a file object, which a refused format, rate or layout leaves untouched."""
    name = target if isinstance(target, str) else f"a {container_format} stream"
    encoded = io.BytesIO()
    encoded.name = name if container_format is None else f"audio.{container_format}"  # It selects the format.
    try:
        with av.open(encoded, "w") as container:
            codec = av.Codec(container.default_audio_codec, "w")
            stream: Any = container.add_stream(codec.name, rate=rate if new_rate is None else new_rate)
            stream.layout = layout_of(len(samples) if new_channels is None else new_channels)
            stream.format = min((form.name for form in codec.audio_formats or ()), key=_BEST_FIRST.index)
            stream.bit_rate = bit_rate or 0
            container.start_encoding()
            if samples.size:
                interleaved = np.ascontiguousarray(samples.T).reshape(1, -1)
                frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=layout_of(len(samples)).name)
                frame.sample_rate, frame.pts = rate, 0
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
            free_graph(stream.codec_context)
        if isinstance(target, str):
            with open(target, "wb") as file:
                file.write(encoded.getbuffer())
        else:
            target.write(encoded.getvalue())
    except (av.FFmpegError, ValueError, OSError) as error:
        raise RuntimeError(f"Could not encode {name} (check the format, rate and channels): {reason(error)}") from error
