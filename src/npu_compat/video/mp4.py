"""Whether an MP4 file turns its pictures, read from its header. PyAV tells only with a decoded frame."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import IO

_IDENTITY = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
# Where the matrix lies in each box, by the box's version.
_MATRIX_OFFSETS = {b"mvhd": (36, 48), b"tkhd": (40, 52)}
_MOST_BOXES = 64


def _boxes(file: IO[bytes], start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Each box's type, and where its contents start and end."""
    for _ in range(_MOST_BOXES):
        if start >= end:
            return
        file.seek(start, os.SEEK_SET)
        size, kind = struct.unpack(">I4s", file.read(8))
        contents = start + (16 if size == 1 else 8)
        start += struct.unpack(">Q", file.read(8))[0] if size == 1 else size or end - start
        yield kind, contents, start
    raise struct.error("too many boxes")


def _matrices(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    for kind, contents, box_end in _boxes(file, start, end):
        if kind == b"trak":
            yield from _matrices(file, contents, box_end)
        elif kind in _MATRIX_OFFSETS:
            file.seek(contents, os.SEEK_SET)
            body = file.read(88)
            yield body[_MATRIX_OFFSETS[kind][body[:1] == b"\1"] :][: len(_IDENTITY)]


def is_upright(file: IO[bytes]) -> bool:
    """False if any track is turned, and if the header cannot be read."""
    try:
        movies = (box for box in _boxes(file, 0, file.seek(0, os.SEEK_END)) if box[0] == b"moov")
        _, start, end = next(movies, (b"", 0, 0))
        return set(_matrices(file, start, end)) == {_IDENTITY}
    except struct.error:
        return False
