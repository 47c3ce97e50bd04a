"""apex's contributed modules."""

from npu_compat.standins.absent import absent_names

__getattr__ = absent_names(__name__)
