"""Run PyTorch code written for CUDA on Huawei Ascend NPUs: ``import npu_compat``."""

from npu_compat._layer import activate, deactivate, report, status
from npu_compat.core.settings import is_our_own_command as _is_our_own_command

__all__ = ["__version__", "activate", "deactivate", "report", "status"]
__version__ = "0.1.0"

# The commands look at the machine as it is, and must start even where the layer cannot.
if not _is_our_own_command():
    activate()
