"""Libraries that look for apex or transformer_engine choose and compute what they did without the stand-ins."""

import json
import os
import sys
from pathlib import Path

import pytest

from support import JOBS, card_environment, run


def test_libraries_that_would_take_them_for_more_than_they_are():
    import apex.normalization
    import transformer_engine
    from accelerate.utils import is_transformer_engine_available
    from transformers.models.t5.modeling_t5 import T5LayerNorm
    from transformers.utils import is_apex_available

    assert apex.normalization.FusedRMSNorm and transformer_engine.pytorch.Linear
    assert not is_apex_available() and not is_transformer_engine_available()
    assert T5LayerNorm.__module__.startswith("transformers.")
    for module in "apex.normalization", "apex.normalization.fused_layer_norm":
        with pytest.raises(ImportError, match="not offered to timm"):
            exec(f"from {module} import FusedLayerNorm", {"__name__": "timm.layers.fast_norm"})
        with pytest.raises(ImportError, match="InstanceNorm is not supplied"):
            exec(f"from {module} import InstanceNorm", {})


CASES = [
    pytest.param("transformers accelerate peft lightning deepspeed megatron", "megatron", marks=pytest.mark.frameworks)
]
if Path(sys.prefix, "popular").exists():  # scripts/setup.sh fills this folder on torch 2.10, with transformers 4.
    CASES.append(pytest.param("transformers timm", "popular"))


@pytest.mark.parametrize(("libraries", "folder"), CASES)
def test_results_are_the_same_with_and_without_them(libraries, folder):
    outputs = []
    for disabled in None, "apex,transformer-engine":
        environment = card_environment(NPU_COMPAT_DISABLE=disabled)
        environment["PYTHONPATH"] += f"{os.pathsep}{Path(sys.prefix, folder)}"
        done = run(sys.executable, JOBS / "beside_apex.py", *libraries.split(), env=environment)
        outputs.append(json.loads(done.stdout.splitlines()[-1]))
    with_them, without = outputs
    assert not without["apex"] and not without["transformer_engine"]
    assert with_them == {**without, "apex": True, "transformer_engine": True}
