"""The kernels that mamba-ssm writes in Triton."""

from npu_compat.standins.absent import absent_names

__getattr__ = absent_names(__name__)
