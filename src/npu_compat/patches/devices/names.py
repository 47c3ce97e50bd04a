"""CUDA's and Ascend's names for a device or a backend, such as "nccl" and "hccl". This module imports no torch."""

from __future__ import annotations

import codecs
from typing import Any


def npu_name(name: str) -> str:
    """The NPU's name for "cuda" or "cuda:N". Any other text comes back as it is."""
    kind, colon, index = name.partition(":")
    return f"npu{colon}{index}" if kind == "cuda" and (index.isdigit() or not colon) else name


class Alias(str):
    """A string that reads as CUDA's name and also equals Ascend's, so that code written for either accepts it."""

    __slots__ = ("_ascend",)
    _ascend: str

    def __new__(cls, cuda: str, ascend: str | None = None) -> Alias:
        alias = super().__new__(cls, cuda)
        alias._ascend = cuda if ascend is None else ascend
        return alias

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or self._ascend == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __contains__(self, part: Any) -> bool:
        return str.__contains__(self, part) or part in self._ascend

    def startswith(self, *arguments: Any) -> bool:  # type: ignore[override]
        return str.startswith(self, *arguments) or self._ascend.startswith(*arguments)

    def __str__(self) -> Alias:
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # It is stored as plain text. Of the callables that weights_only loading allows, only this one returns a str.
        return codecs.encode, (codecs.encode(self[:], "rot_13"), "rot_13")
