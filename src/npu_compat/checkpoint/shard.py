"""One safetensors file.

The library validates and writes it. Values are read by their offsets, a piece at a time: without torch the
library cannot return bf16 or FP8, and every page of its memory map would count against the process.
"""

from __future__ import annotations

import functools
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from npu_compat.checkpoint import floats
from npu_compat.checkpoint.errors import Damaged, Problem, Refused
from npu_compat.checkpoint.floats import Array

_LONGEST_HEADER = 100_000_000  # The library's limit.
_PIECE_BYTES = 1 << 20
_LATER_DTYPES = {"F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "F4": 4, "C64": 64}  # Bytes for eight values.


class Tensor(NamedTuple):
    name: str
    dtype: str  # As safetensors spells it, such as "BF16".
    shape: tuple[int, ...]
    path: Path
    file: str  # As the index spells it.
    offset: int
    size: int  # In bytes.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def problem(self, message: str) -> Problem:
        return Problem(self.file, self.name, message)

    def read(self) -> Array:
        """All of the bytes."""
        return next(self.pieces(self.size), np.empty(0, np.uint8))

    def pieces(self, piece_bytes: int = _PIECE_BYTES) -> Iterator[Array]:
        """The bytes, in new arrays of that size."""
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            for start in range(0, self.size, max(piece_bytes, 1)):
                piece = np.empty(min(piece_bytes, self.size - start), np.uint8)
                if file.readinto(piece.data) != piece.size:
                    raise Damaged(self.problem("the file was cut short while it was being read"))
                yield piece


class Content(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: Array


def read_tensors(path: Path, file: str) -> list[Tensor]:
    """The file's tensors in the order of their bytes. Raises Damaged unless the library accepts it."""
    if not path.is_file():
        raise Damaged(Problem(file, None, "the file is a broken link" if path.is_symlink() else "the file is missing"))
    tensors, size = _parse_header(path, file), path.stat().st_size
    if lost := [tensor for tensor in tensors if tensor.offset + tensor.size > size]:
        whole = max(tensor.offset + tensor.size for tensor in lost)
        others = f", with the {len(lost) - 1} after it" if lost[1:] else ""
        raise Damaged(lost[0].problem(f"truncated at {size:,} of {whole:,} bytes, so this tensor is lost{others}"))
    try:
        with safetensors.safe_open(path, framework="numpy"):
            return tensors
    except safetensors.SafetensorError as error:
        for dtype in {tensor.dtype for tensor in tensors} & _LATER_DTYPES.keys():
            if not _library_reads(dtype):
                raise Refused(f"{file} holds {dtype} tensors: `pip install --upgrade safetensors`") from error
        raise Damaged(Problem(file, None, f"safetensors rejects the file ({error})")) from error


def without_doubles(pairs: list[tuple[str, Any]], file: str) -> dict[str, Any]:
    """A JSON object. Left to itself, json keeps the last of two equal keys without a word."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        name, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise Damaged(Problem(file, name, "doubled: it is listed twice"))
    return entries


def _parse_header(path: Path, file: str) -> list[Tensor]:
    def damaged(message: str) -> Damaged:
        return Damaged(Problem(file, None, message))

    size = path.stat().st_size
    with open(path, "rb") as stream:
        start = stream.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise damaged("this is a Git LFS pointer, not the weights: run `git lfs pull`")
        if length > _LONGEST_HEADER:
            raise damaged("this is not a safetensors file")
        if 8 + length > size:
            raise damaged(f"truncated at {size:,} bytes, inside the header")
        text = stream.read(length)
    try:
        header = json.loads(text, object_pairs_hook=functools.partial(without_doubles, file=file))
        header.pop("__metadata__", None)
        tensors = []
        for name, entry in header.items():
            first, end = map(int, entry["data_offsets"])
            shape = tuple(entry["shape"])
            tensors.append(Tensor(name, str(entry["dtype"]), shape, path, file, 8 + length + first, end - first))
    except Damaged:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(f"the header cannot be read ({type(error).__name__}: {error})") from error
    return sorted(tensors, key=lambda tensor: (tensor.offset, tensor.name))


def _library_reads(dtype: str) -> bool:
    size = _LATER_DTYPES[dtype]
    header = json.dumps({"probe": {"dtype": dtype, "shape": [8], "data_offsets": [0, size]}}).encode()
    try:
        safetensors.deserialize(len(header).to_bytes(8, "little") + header + bytes(size))
    except safetensors.SafetensorError:
        return False
    return True


def write(path: Path, contents: Mapping[str, Content]) -> None:
    specifications: dict[str, Any] = {}
    for name, (dtype, shape, data) in contents.items():
        layout: dict[str, Any] = {"dtype": floats.NAMES[dtype], "shape": list(shape)}
        if hasattr(safetensors, "TensorSpec"):
            specifications[name] = safetensors.TensorSpec(**layout, data_ptr=data.ctypes.data, data_len=data.nbytes)
        else:  # Older releases take a copy.
            specifications[name] = {**layout, "data": data.tobytes()}
    try:
        safetensors.serialize_file(specifications, str(path), metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"{path.name} could not be written ({error})") from error
