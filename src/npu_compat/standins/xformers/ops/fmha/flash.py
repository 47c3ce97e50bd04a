"""The names of xformers' flash kernels, which callers pass as `op`."""

from .common import AttentionBwOpBase, AttentionFwOpBase

FwOp, BwOp = AttentionFwOpBase, AttentionBwOpBase
