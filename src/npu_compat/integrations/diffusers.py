"""Lets a diffusers pipeline take ``device_map="cuda"``. diffusers lists only the device it found, which is "npu"."""
# https://github.com/huggingface/diffusers/blob/v0.43.0/src/diffusers/pipelines/pipeline_utils.py#L124

from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import require
from npu_compat.core.table import Skip


def accept_cuda_device_map(edits: Edits) -> None:
    from diffusers.pipelines import pipeline_utils

    strategies = require(pipeline_utils.__name__, "SUPPORTED_DEVICE_MAP", since=(0, 28))
    if strategies == ["balanced"]:
        raise Skip("this diffusers takes no device as a pipeline's device_map, on CUDA either")
    edits.set(pipeline_utils, "SUPPORTED_DEVICE_MAP", [*strategies, "cuda"])
