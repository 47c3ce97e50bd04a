"""Patches for ``torch.compile`` and graph capture."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "torch-compile",
        "torch",
        "patches.compilation:apply",
        "`torch.compile` runs eagerly where the NPU has no working backend.",
    ),
    Patch(
        "dynamo",
        "torch._dynamo",
        "patches.dynamo:apply",
        "Code that is really compiled has no graph break at our wrappers, and gets the same answers about its device.",
    ),
)
