"""Patches that supply a package which does not run on Ascend."""

from npu_compat.catalog import megatron
from npu_compat.core.table import Patch
from npu_compat.standins.table import STAND_INS, StandIn


def _supplying(row: StandIn) -> Patch:
    where = "over PyAV, where the real one is absent or cannot load" if row.video else "on the NPU's operators"
    summary = f"`import {row.package}` gives a stand-in for {row.distribution} {row.version} {where}."
    return Patch(row.distribution, None, "standins.finder:provide", summary, arguments=(row.package,))


PATCHES: tuple[Patch, ...] = (
    *map(_supplying, STAND_INS.values()),
    *megatron.PATCHES,
    Patch(
        "torchvision-readers",
        "torchvision",
        "integrations.torchvision.readers:restore",
        "`torchvision.io.VideoReader`, `read_video` and `set_video_backend` exist where torchvision has removed them.",
    ),
    Patch(
        "transformers-video",
        "transformers.video_utils",
        "integrations.transformers.video:accept_restored_readers",
        "transformers' `torchvision` video backend accepts those readers.",
        since="4.52",
    ),
)
