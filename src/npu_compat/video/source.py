"""Where the encoded bytes come from: a path, a URL, bytes or a file object."""

from __future__ import annotations

import io
import os
import stat
from typing import Any

import av

from npu_compat.video.notices import warn


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


class Source:
    """Something that FFmpeg can open more than once, and in any process."""

    name: str

    def _input(self) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        """Closes the file handle, unless the caller opened it."""

    def open(self) -> Any:
        """A container at its start. Containers opened earlier must not be read again."""
        try:
            # FFmpeg decodes a few frames here only to learn their format, so their quality does not matter.
            return av.open(self._input(), "r", options={"skip_loop_filter": "all"}, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            self.close()
            raise RuntimeError(f"Could not open input file: {self.name} {reason(error)}") from error


def source_of(given: Any) -> Source:
    if isinstance(given, str | os.PathLike):
        name = os.fsdecode(given)
        return _File(name) if os.path.exists(name) else Address(name)
    if isinstance(given, bytes | bytearray | memoryview):
        return _Bytes(bytes(given))
    if isinstance(given, io.TextIOBase):
        raise TypeError(f"{_name_of(given)} is open for reading text. Open it with 'rb'.")
    if hasattr(given, "read") and hasattr(given, "seek"):
        return _FileObject(given)
    raise TypeError(
        f"Unknown source type: {type(given)}. Give a path, a URL, bytes, or a binary file object with read and seek."
    )


def _name_of(file: Any) -> str:
    names = (getattr(file, attribute, None) for attribute in ("name", "path"))
    return next((os.fspath(name) for name in names if isinstance(name, str | os.PathLike)), f"<{type(file).__name__}>")


class Address(Source):
    """A name that FFmpeg opens for itself."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _input(self) -> str:
        return self.name


class _Bytes(Source):
    def __init__(self, data: bytes) -> None:
        self.name, self._data = f"<{len(data)} bytes>", data

    def _input(self) -> io.BytesIO:
        return io.BytesIO(self._data)


class _File(Source):
    """Holds one handle, so that the file may be deleted, renamed or replaced while it is being decoded."""

    _file: io.FileIO | None = None

    def __init__(self, name: str) -> None:
        self.name, self._path = name, os.path.abspath(name)
        self._pid = os.getpid()
        self._identity = self._identify()

    def _identify(self) -> tuple[int, int]:
        status = os.stat(self._path)
        if not stat.S_ISREG(status.st_mode):
            raise RuntimeError(f"Could not open input file: {self.name} is not a regular file")
        return status.st_size, status.st_mtime_ns

    def _input(self) -> io.FileIO:
        if self._file is not None and self._pid != os.getpid():
            # An inherited handle shares its offset with the parent and every sibling.
            inherited, self._file = self._file, None
            with inherited:
                if os.path.exists(link := f"/proc/self/fd/{inherited.fileno()}"):
                    self._file = io.FileIO(link)
        if self._file is None:
            if self._identify() != self._identity:
                raise RuntimeError(f"{self.name} has changed since its decoder was made")
            self._file = io.FileIO(self._path)
        self._pid = os.getpid()
        self._file.name = self._path  # FFmpeg goes by the extension, and finds a playlist's parts beside it.
        self._file.seek(0)
        return self._file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    __del__ = close

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}


class _FileObject(Source):
    def __init__(self, file: Any) -> None:
        self.name, self._file, self._pid = _name_of(file), file, os.getpid()

    def _input(self) -> _PrivateOffset:
        plain = _plain_file(self._file)
        if plain is not None:
            plain.flush()
        elif self._pid != os.getpid() and not isinstance(self._file, io.BytesIO):
            warn(
                f"the file object {self.name} was opened before this process was forked. If it reads through a file "
                "handle, the processes will disturb each other: open it in the worker, or give a path."
            )
        return _PrivateOffset(self._file, plain)

    def __reduce__(self) -> tuple[Any, ...]:
        if (plain := _plain_file(self._file)) is not None and os.path.isfile(self.name):
            named, held = os.stat(self.name), os.fstat(plain.fileno())
            if os.path.samestat(named, held):
                return _File, (os.path.abspath(self.name),)
        return _FileObject, (self._file,)


def _plain_file(file: Any) -> Any:
    """The file on disk whose bytes `file` gives unchanged, or None. Having a fileno is not enough: gzip has one."""
    wrapped = {"LocalFileOpener": "f", "_TemporaryFileWrapper": "file"}.get(type(file).__name__)  # fsspec, tempfile
    file = getattr(file, wrapped, None) if wrapped else file
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    return file if type(raw) is io.FileIO else None


class _PrivateOffset:
    """Reads a file object from a position of its own, since other decoders and processes may be using the object."""

    def __init__(self, file: Any, plain: Any) -> None:
        self._file, self._plain = file, plain
        self._position = 0

    def read(self, size: int) -> bytes:
        if self._plain is not None:
            data = os.pread(self._plain.fileno(), size, self._position)
        else:
            self._file.seek(self._position, os.SEEK_SET)
            data = bytes(self._file.read(size))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int) -> int:
        if whence == os.SEEK_END:
            offset += self._size()
        elif whence == os.SEEK_CUR:
            offset += self._position
        if offset < 0:
            return -1
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def _size(self) -> int:
        if self._plain is not None:
            return os.fstat(self._plain.fileno()).st_size
        size = self._file.seek(0, os.SEEK_END)
        return int(self._file.tell() if size is None else size)
