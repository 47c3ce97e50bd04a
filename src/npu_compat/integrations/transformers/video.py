"""transformers refuses its torchvision video backend by torchvision's version, though the readers are back."""
# https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/video_utils.py#L544

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip


def accept_restored_readers(edits: Edits) -> None:
    from transformers import video_utils

    if not hasattr(video_utils, "is_torchvision_video_decoding_available"):
        raise Skip("this transformers does not judge torchvision's readers by its version")

    def has_reader() -> bool:
        return hasattr(getattr(video_utils, "torchvision_io", None), "read_video")

    edits.wrap(video_utils, "is_torchvision_video_decoding_available", lambda asked: lambda: asked() or has_reader())
