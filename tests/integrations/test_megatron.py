"""Megatron Core on the stand-ins for transformer_engine and apex."""

import os
import sys
from pathlib import Path

import pytest

from support import JOBS, card_environment, python, torchrun

# Megatron imports Triton, which changes what torch and transformers do. So scripts/setup.sh keeps both apart.
MEGATRON = Path(sys.prefix, "megatron")


@pytest.mark.frameworks
@pytest.mark.ranks
def test_each_kind_of_parallelism_trains_as_a_plain_loop_and_a_run_resumes(tmp_path):
    environment = card_environment(CUDA_DEVICE_MAX_CONNECTIONS=1)
    environment["PYTHONPATH"] += f"{os.pathsep}{MEGATRON}"
    done = torchrun(JOBS / "megatron_core.py", tmp_path, env=environment, timeout=550)
    assert done.stdout.count("passed: ") == 2 * 9


def test_the_training_scripts_do_not_look_for_nvcc(tmp_path):
    """That part of Megatron-LM is not in megatron-core."""
    (tmp_path / "megatron" / "legacy").mkdir(parents=True)
    source = "import subprocess\ndef load(args):\n    subprocess.check_output(['no-cuda/bin/nvcc', '-V'])"
    (tmp_path / "megatron" / "legacy" / "fused_kernels.py").write_text(source)
    (tmp_path / "megatron" / "__init__.py").touch()
    done = python(
        "import npu_compat\nfrom megatron.legacy import fused_kernels\nfused_kernels.load(None)", cwd=tmp_path
    )
    assert "npu_compat" not in done.stderr, "the lack of megatron.core is no loss"
