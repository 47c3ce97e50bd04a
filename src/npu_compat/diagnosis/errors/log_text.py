"""Reads a log of any size, plain or compressed, as blocks of UTF-8."""

from __future__ import annotations

import codecs
import importlib
import io
import itertools
import json
from collections.abc import Iterator

BLOCK_BYTES = 1 << 20

_COMPRESSED = {b"\x1f\x8b\x08": "gzip", b"BZh91AY": "bz2", b"\xfd7zXZ\0": "lzma"}
_UNREADABLE = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}


class UnreadableLog(Exception):
    """The log cannot be read, and the message says why."""


def _unpacked(stream: io.BufferedReader) -> Iterator[bytes]:
    head = stream.peek(8)
    for mark, kind in _UNREADABLE.items():
        if head.startswith(mark):
            raise UnreadableLog(f"it is {kind}; unpack it first, or pipe it to `npu-compat explain -`")
    for mark, module in _COMPRESSED.items():
        if head.startswith(mark):
            stream = importlib.import_module(module).open(stream)
    try:
        yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
    except Exception as error:  # Each decompressor has error classes of its own.
        raise UnreadableLog(str(error)) from error


def blocks(stream: io.BufferedReader) -> Iterator[bytes]:
    raw = _unpacked(stream)
    first = next(raw, b"").lstrip(b"\0")  # A rotated log starts with NULs, and a crashed writer leaves more.
    for text in codecs.iterdecode(itertools.chain([first], raw), json.detect_encoding(first), "replace"):
        yield text.encode().replace(b"\0", b"")
