"""diffusers knows the card as "npu", so it refuses ``device_map="cuda"``."""

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip


def accept_cuda_device_map(edits: Edits) -> None:
    from diffusers.pipelines import pipeline_utils

    strategies = getattr(pipeline_utils, "SUPPORTED_DEVICE_MAP", [])
    if "npu" not in strategies:
        raise Skip("this diffusers takes no device as a pipeline's device_map")
    edits.set(pipeline_utils, "SUPPORTED_DEVICE_MAP", [*strategies, "cuda"])
