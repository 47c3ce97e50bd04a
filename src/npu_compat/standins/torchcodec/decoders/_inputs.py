"""Reads the decoders' arguments."""

from __future__ import annotations

import json
from typing import Any

import torch

from npu_compat.video.source import Source, source_of
from npu_compat.video.timeline import Timeline


def read_source(source: Any) -> Source:
    if isinstance(source, torch.Tensor):
        if source.dtype != torch.uint8:
            raise RuntimeError(f"A tensor of encoded bytes must be uint8, not {source.dtype}")
        source = source.cpu().numpy().tobytes()
    return source_of(source)


def read_frame_mappings(mappings: Any) -> Timeline:
    """From the JSON of ``ffprobe -show_frames -show_entries frame=pts,duration,key_frame -of json``."""
    try:
        parsed = json.loads(mappings.read() if hasattr(mappings, "read") else mappings)
    except json.JSONDecodeError as error:
        raise ValueError(f"Invalid custom frame mappings: they are not JSON ({error}).") from error
    try:
        frames = parsed["frames"]
        # Older versions of ffprobe prefix the names.
        pts, duration = (name if name in frames[0] else f"pkt_{name}" for name in ("pts", "duration"))
        rows = [(int(frame[pts]), int(frame[duration]), int(frame["key_frame"])) for frame in frames]
    except (LookupError, TypeError) as error:
        raise ValueError(
            "Invalid custom frame mappings: they need a list 'frames', each with 'pts', 'duration' and 'key_frame'."
        ) from error
    return Timeline([row[0] for row in rows], [row[1] for row in rows], [row[0] for row in rows if row[2]])
