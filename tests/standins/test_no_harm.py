"""Libraries that look for apex or transformer_engine choose and compute what they did without the stand-ins."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

from support import JOBS, card_environment, run

POPULAR = Path(sys.prefix, "popular")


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


@pytest.mark.frameworks
def test_results_are_the_same_with_and_without_them():
    """Each stack tests those of the libraries that it has."""
    present = [name for name in ("peft", "lightning", "deepspeed") if importlib.util.find_spec(name)]
    libraries = ["transformers", "accelerate", *present, *(["timm"] if (POPULAR / "timm").exists() else [])]
    outputs = []
    for disabled in None, "apex,transformer-engine":
        environment = card_environment(NPU_COMPAT_DISABLE=disabled)
        environment["PYTHONPATH"] += f"{os.pathsep}{POPULAR}"
        done = run(sys.executable, JOBS / "beside_apex.py", *libraries, env=environment)
        outputs.append(json.loads(done.stdout.splitlines()[-1]))
    with_them, without = outputs
    assert not without["apex"] and not without["transformer_engine"]
    assert with_them == {**without, "apex": True, "transformer_engine": True}
