"""The kernels of mamba-ssm."""

from npu_compat.standins.absent import absent_names

__getattr__ = absent_names(__name__)
