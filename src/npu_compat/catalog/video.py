"""Patches for video libraries."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "torchcodec",
        None,
        "standins.video_libraries:provide_torchcodec",
        "`torchcodec` decodes with PyAV where the real one is absent or cannot load.",
    ),
    Patch(
        "decord",
        None,
        "standins.video_libraries:provide_decord",
        "`decord` decodes with PyAV where the real one is absent or cannot load.",
    ),
)
