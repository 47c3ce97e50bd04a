"""The names of xformers' cutlass kernels, which callers pass as `op`."""

from npu_compat.standins.absent import absent_names

from .common import AttentionBwOpBase, AttentionFwOpBase

FwOp, BwOp = AttentionFwOpBase, AttentionBwOpBase
__getattr__ = absent_names(__name__)
