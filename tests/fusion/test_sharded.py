"""The fusions on sharded models."""

import pytest

from support import JOBS, torchrun


@pytest.mark.ranks
@pytest.mark.frameworks
def test_fsdp_tensor_parallelism_and_zero_3(tmp_path):
    torchrun(JOBS / "sharded_fusion.py", cwd=tmp_path)
