"""The names by which callers choose a CUDA kernel. Every choice runs on the same engine."""

import torch


class AttentionOpBase:
    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})


class AttentionFwOpBase(AttentionOpBase):
    pass


class AttentionBwOpBase(AttentionOpBase):
    pass


AttentionOp = tuple[type[AttentionFwOpBase] | None, type[AttentionBwOpBase] | None]
