"""Keeps ``nn.TransformerEncoder`` and ``nn.MultiheadAttention`` on the card in evaluation mode."""

from __future__ import annotations

import torch

from npu_compat.core.edits import Edits


def apply(edits: Edits) -> None:
    # torch takes its fast path on the NPU too, where its kernels run on the CPU and nested tensors do not exist.
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/transformer.py#L513
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    edits.on_undo(lambda: torch.backends.mha.set_fastpath_enabled(was_enabled))
