"""The names of xformers' cutlass kernels, which callers pass as `op`."""

from .common import AttentionBwOpBase, AttentionFwOpBase

FwOp, BwOp = AttentionFwOpBase, AttentionBwOpBase
