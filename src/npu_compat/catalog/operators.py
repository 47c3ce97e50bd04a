"""Patches for the operators that a card refuses, or computes differently from CUDA."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "wide-dtypes",
        "torch",
        "patches.wide_dtypes:apply",
        "A cast to float64 gives float64, and float64 or complex operators that the card refuses go another way.",
    ),
)
