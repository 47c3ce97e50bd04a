"""The recurrent layers on sharded models."""

import pytest

from support import JOBS, torchrun


@pytest.mark.ranks
@pytest.mark.frameworks
def test_ddp_fsdp_and_zero_3(tmp_path):
    torchrun(JOBS / "sharded_hybrids.py", cwd=tmp_path)
