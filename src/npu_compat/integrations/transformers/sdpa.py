"""What transformers does around sdpa that costs launches on an NPU, or changes the result."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.torch_internals import capture


def call_as_on_cuda(edits: Edits) -> None:
    """For an NPU it turns a float mask into a boolean one, which loses a bias. Version 4 also repeats grouped keys."""
    edits.set(sys.modules["transformers.integrations.sdpa_attention"], "_is_torch_npu_available", False)


def skip_causal_masks(edits: Edits) -> None:
    if int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5:
        raise Skip("transformers 5 does this itself")
    edits.wrap(sys.modules["transformers.masking_utils"], "_preprocess_mask_arguments", _noticing_single_samples)


def _noticing_single_samples(original: Callable[..., Any]) -> Callable[..., Any]:
    """Version 4 takes any unpadded batch for a packed one. One wait for each pass saves a mask over all tokens."""

    def preprocess(config: Any, *args: Any, **kwargs: Any) -> Any:
        is_final, mask, samples, *sizes = original(config, *args, **kwargs)
        if config._attn_implementation == "sdpa" and _can_read(samples) and not samples[:, -1].any():
            samples = None
        return is_final, mask, samples, *sizes

    return preprocess


def _can_read(samples: Any) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(samples) is not torch.Tensor:
        return False
    return samples.device.type == "npu" and samples.numel() > 0 and not capture.is_capturing()
