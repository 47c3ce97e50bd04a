"""Patches that supply a package which does not run on Ascend."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "flash-attn",
        None,
        "standins.flash_attn_import:provide",
        "`import flash_attn` gives a stand-in for flash-attn 2.8.3 that runs on the NPU's fused operators.",
    ),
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
    Patch(
        "torchvision-readers",
        "torchvision",
        "standins.video_libraries:add_torchvision_readers",
        "`torchvision.io.VideoReader`, `read_video` and `set_video_backend` exist where torchvision has removed them.",
    ),
    Patch(
        "transformers-video",
        "transformers.video_utils",
        "standins.video_libraries:let_transformers_use_torchvision",
        "transformers' `torchvision` video backend accepts those readers.",
    ),
)
