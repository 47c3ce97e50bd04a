"""``npu-compat run --compare``. Without that option, nothing beyond this module is loaded."""

from __future__ import annotations

import os

from npu_compat.core.edits import Edits
from npu_compat.core.settings import COMPARE_FILE
from npu_compat.core.table import Skip


def compare_with_the_cpu(edits: Edits) -> None:
    if not os.environ.get(COMPARE_FILE):
        raise Skip("the job was not started by `npu-compat run --compare`")
    from npu_compat.diagnosis.compare import results, sampler

    sampler.Sampler(results.Results(os.environ[COMPARE_FILE])).start(edits)
