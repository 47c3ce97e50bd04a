"""Reads a log of any size and encoding as blocks in which ASCII text is plain bytes."""

from __future__ import annotations

import codecs
import importlib
import io
import itertools
from collections.abc import Iterator
from typing import IO

BLOCK_BYTES = 1 << 20

_COMPRESSED = {b"\x1f\x8b\x08": "gzip", b"BZh91AY": "bz2", b"\xfd7zXZ\0": "lzma"}
_UNREADABLE = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class UnreadableLog(Exception):
    """The message says why."""


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 if the text starts like that. Every other encoding of interest keeps ASCII as it is."""
    for mark, encoding in _WIDE_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:4096:2], head[1:4096:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 4 and low.count(0) < len(low) / 20:
            return encoding
    return None


def readable(line: bytes) -> str:
    """One line as text. Logs from several machines mix encodings, so each line is judged alone."""
    for encoding in ("utf-8", "gbk"):
        try:
            # Not final: the line may have been cut inside a character.
            return codecs.getincrementaldecoder(encoding)().decode(line)
        except UnicodeDecodeError:
            continue
    return line.decode("utf-8", "replace")


def _unpacked(stream: io.BufferedReader) -> IO[bytes]:
    head = stream.peek(8)
    for mark, kind in _UNREADABLE.items():
        if head.startswith(mark):
            raise UnreadableLog(f"it is {kind}; unpack it first, or pipe it to `npu-compat explain -`")
    for mark, module in _COMPRESSED.items():
        if head.startswith(mark):
            return importlib.import_module(module).open(stream)  # type: ignore[no-any-return]
    return stream


def _raw_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    while True:
        try:
            block = stream.read(BLOCK_BYTES)
        except Exception as error:  # Each decompressor has error classes of its own.
            raise UnreadableLog(str(error)) from error
        if not block:
            return
        yield block


def blocks(stream: io.BufferedReader) -> Iterator[bytes]:
    raw = _raw_blocks(_unpacked(stream))
    first = next(raw, b"")
    encoding = wide_encoding(first)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
    for block in itertools.chain([first], raw):
        narrow = decoder.decode(block).encode() if decoder else block
        # NULs come from a rotated or crashed writer, and from UTF-16 appended to a log that began otherwise.
        yield narrow.replace(b"\0", b"")
