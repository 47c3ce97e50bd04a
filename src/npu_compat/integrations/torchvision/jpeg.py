"""Serves ``decode_jpeg(device="cuda")`` and ``encode_jpeg`` of a card's tensor with the CPU's codec, not nvJPEG."""

import torch

from npu_compat.core import callers, routes
from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.patches.devices.names import npu_name
from npu_compat.torch_internals import registry


def _decode(files: list[torch.Tensor], mode: int, device: torch.device) -> list[torch.Tensor]:
    routes.fallback("cpu", "decode_jpeg", "decode_jpeg decodes on the CPU, and then copies the image to the card.")
    # The CPU's decoder returns a permuted view, where nvJPEG's result is contiguous.
    return [torch.ops.image.decode_jpeg(file, mode, False).contiguous().to(npu_name(str(device))) for file in files]


def _encode(images: list[torch.Tensor], quality: int) -> list[torch.Tensor]:
    routes.fallback("cpu", "encode_jpeg", "encode_jpeg copies the image from the card, and encodes it on the CPU.")
    return [torch.ops.image.encode_jpeg(image.cpu(), quality).to(image.device) for image in images]


def register(edits: Edits) -> None:
    if not hasattr(torch.ops.image, "decode_jpeg"):
        raise Skip("this torchvision could not load its image codecs")
    # Told the truth, this module would ignore the device, and return the image on the CPU without a word.
    callers.tell_cuda(edits, "torchvision.io.image")
    # The encoded files are CPU tensors.
    registry.add_kernel(edits, torch.ops.image.decode_jpegs_cuda.default, "CPU", _decode, replaces=True)
    registry.add_kernel(edits, torch.ops.image.encode_jpegs_cuda.default, registry.NPU, _encode)
