"""Resizing and cropping as frames are decoded."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from npu_compat.video.pixels import Filter

__all__ = ["CenterCrop", "DecoderTransform", "RandomCrop", "Resize"]


class DecoderTransform(ABC):
    """A step whose result has `size`, a height and a width."""

    def __init__(self, size: Sequence[int]) -> None:
        if size is None or len(size) != 2:
            raise ValueError(f"{type(self).__name__} must have a (height, width) pair for the size, got {size}.")
        self.size = size

    @abstractmethod
    def _filter(self, height: int, width: int) -> Filter:
        """The FFmpeg filter for frames of this size."""


class Resize(DecoderTransform):
    """Bilinear, with antialiasing."""

    def _filter(self, height: int, width: int) -> Filter:
        return "scale", f"{self.size[1]}:{self.size[0]}:flags=bilinear:threads=1"


class CenterCrop(DecoderTransform):
    def _filter(self, height: int, width: int) -> Filter:
        if self.size[0] > height or self.size[1] > width:
            raise RuntimeError(f"The crop size {self.size} is greater than the input's, {(height, width)}.")
        return "crop", f"{self.size[1]}:{self.size[0]}:exact=1"


class RandomCrop(DecoderTransform):
    """One place, drawn from torch's generator, for all the frames of a decoder."""

    def _filter(self, height: int, width: int) -> Filter:
        if self.size[0] > height or self.size[1] > width:
            raise ValueError(f"Input dimensions {(height, width)} are smaller than the crop size {self.size}.")
        top, left = (int(torch.randint(room + 1, ())) for room in (height - self.size[0], width - self.size[1]))
        return "crop", f"{self.size[1]}:{self.size[0]}:{left}:{top}:exact=1"


def _from_torchvision(transform: Any) -> DecoderTransform:
    v2 = sys.modules.get("torchvision.transforms.v2")
    if v2 is not None and isinstance(transform, v2.Resize):
        if transform.interpolation not in (v2.InterpolationMode.BILINEAR, "bilinear") or transform.antialias is False:
            raise ValueError("torchvision's Resize must use bilinear interpolation and antialiasing here.")
        return Resize(transform.size)
    if v2 is not None and isinstance(transform, v2.CenterCrop):
        return CenterCrop(transform.size)
    if v2 is not None and isinstance(transform, v2.RandomCrop):
        if transform.padding is not None or transform.pad_if_needed:
            raise ValueError("torchvision's RandomCrop must not pad here.")
        return RandomCrop(transform.size)
    raise ValueError(f"Unsupported transform: {transform}. Use Resize, CenterCrop or RandomCrop.")


def as_filters(transforms: Sequence[Any], size: tuple[int, int]) -> tuple[list[Filter], tuple[int, int]]:
    """The filters for frames of `size`, and the size that they leave."""
    filters = []
    for given in transforms:
        transform = given if isinstance(given, DecoderTransform) else _from_torchvision(given)
        if min(transform.size) <= 0:
            raise RuntimeError(f"The size of a transform must be positive, got {transform.size}.")
        filters.append(transform._filter(*size))
        size = (transform.size[0], transform.size[1])
    return filters, size
