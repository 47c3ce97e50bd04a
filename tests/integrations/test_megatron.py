"""Megatron Core on the stand-ins for transformer_engine and apex."""

import os
import sys
from pathlib import Path

import pytest

from support import JOBS, card_environment, torchrun

# Megatron imports Triton, which changes what torch and transformers do. So scripts/setup.sh keeps both apart.
MEGATRON = Path(sys.prefix, "megatron")


@pytest.mark.frameworks
@pytest.mark.ranks
def test_each_kind_of_parallelism_trains_as_a_plain_loop_and_a_run_resumes(tmp_path):
    environment = card_environment(CUDA_DEVICE_MAX_CONNECTIONS=1)
    environment["PYTHONPATH"] += f"{os.pathsep}{MEGATRON}"
    done = torchrun(JOBS / "megatron_core.py", tmp_path, env=environment, timeout=550)
    assert done.stdout.count("passed: ") == 2 * 9
