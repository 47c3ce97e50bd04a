"""Run PyTorch code written for CUDA on Huawei Ascend NPUs.

``import npu_compat`` is the whole port. It makes ``torch.cuda`` reach the NPU, turns ``nccl`` into ``hccl``, supplies
packages that need CUDA (flash_attn among them), and passes all this on to child processes. Without an Ascend card it
changes nothing.

Put the import anywhere before the first use of a card; first is best. It loads no torch. Each patch waits until the
library that it changes is imported, or applies at once if that library is loaded already.

To ask what happened, call `status()` for the state of each patch, and `report()` for the slower routes that the job
took. Each such route also gives one `FallbackWarning`. `deactivate()` undoes every patch, and ``NPU_COMPAT=0`` keeps
them from applying.
"""

from npu_compat._layer import activate, deactivate, report, status
from npu_compat.core.routes import FallbackWarning
from npu_compat.core.settings import is_our_own_command as _is_our_own_command

__all__ = ["FallbackWarning", "__version__", "activate", "deactivate", "report", "status"]
__version__ = "0.3.0"

# The commands inspect the machine as it is, and must start even where the layer cannot.
if not _is_our_own_command():
    activate()
