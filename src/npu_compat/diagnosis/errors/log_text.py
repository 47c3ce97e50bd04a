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


class Log:
    def __init__(self, stream: io.BufferedReader) -> None:
        head = stream.peek(8)
        for mark, kind in _UNREADABLE.items():
            if head.startswith(mark):
                raise UnreadableLog(f"it is {kind}; unpack it first, or pipe it to `npu-compat explain -`")
        module = next((module for mark, module in _COMPRESSED.items() if head.startswith(mark)), None)
        self._stream = importlib.import_module(module).open(stream) if module else stream
        self.why_incomplete: str | None = None  # Set by `blocks` if the log breaks off, as when its writer was killed.

    def _unpacked(self) -> Iterator[bytes]:
        block = bytearray()
        try:
            # Unlike read(), read1() hands over what it has before it meets the damage.
            while part := self._stream.read1(BLOCK_BYTES):
                block += part
                if len(block) >= BLOCK_BYTES:
                    yield bytes(block)
                    block.clear()
        except Exception as error:  # Each decompressor has error classes of its own.
            self.why_incomplete = str(error)
        yield bytes(block)

    def blocks(self) -> Iterator[bytes]:
        raw = self._unpacked()
        first = next(raw).lstrip(b"\0")  # A rotated log starts with NULs, and a crashed writer leaves more.
        for text in codecs.iterdecode(itertools.chain([first], raw), json.detect_encoding(first), "replace"):
            yield text.encode().replace(b"\0", b"")
