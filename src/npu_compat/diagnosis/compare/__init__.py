"""``npu-compat run --compare``. Without that option, nothing beyond this module is loaded."""

from __future__ import annotations

import os

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip

# The command passes the file's path to the job's processes in this variable. Users do not set it.
VARIABLE = "_NPU_COMPAT_COMPARE"


def compare_with_the_cpu(edits: Edits) -> None:
    if not os.environ.get(VARIABLE):
        raise Skip("the job was not started by `npu-compat run --compare`")
    from npu_compat.diagnosis.compare import results, sampler

    sampler.Sampler(results.Results(os.environ[VARIABLE])).start(edits)
