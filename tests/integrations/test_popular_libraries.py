"""Libraries that training code commonly installs import under the layer, and each is given the right answers."""

import json
import sys
from pathlib import Path

import pytest
import torch

from npu_compat.core.import_watch import is_installed
from support import card_environment, python

APART = Path(sys.prefix, "popular")  # scripts/setup.sh fills this folder on torch 2.10.
# These are the modules that ask about CUDA as they are imported.
MODULES = """
    bitsandbytes compressed_tensors fla.utils fla.ops.gated_delta_rule kernels kornia.feature liger_kernel.utils
    mmcv.cnn mmengine.runner peft timm.data timm.optim torchao.optim torchao.quantization torchvision.models
    triton.backends.nvidia.driver trl.trainer.dpo_trainer trl.trainer.grpo_trainer trl.trainer.sft_trainer
""".split()  # noqa: SIM905
IMPORT = """
import importlib, json, sys, torch
if {layer}:
    import npu_compat
failures = {{}}
for name in {modules}:
    try:
        importlib.import_module(name)
    except Exception as error:
        failures[name] = repr(error)
choices = {{
    "bitsandbytes": lambda: sys.modules["bitsandbytes.cextension"].BNB_BACKEND,
    "liger_kernel": lambda: sys.modules["liger_kernel.utils"].infer_device(),
    "mmengine": lambda: sys.modules["mmengine.device"].is_cuda_available(),
    "triton": lambda: sys.modules["triton.backends.nvidia.driver"].CudaDriver.is_active(),
}}
print(json.dumps([failures, {{name: ask() for name, ask in choices.items() if name in sys.modules}}]))
"""


def imported(modules, layer):
    environment = card_environment(HF_HUB_OFFLINE=1)
    environment["PYTHONPATH"] += f":{APART}"
    return json.loads(python(IMPORT.format(modules=modules, layer=layer), env=environment).stdout.splitlines()[-1])


def test_none_fails_to_import_because_of_the_layer():
    packages = {name: name.partition(".")[0] for name in MODULES}
    modules = [name for name, package in packages.items() if is_installed(package) or (APART / package).exists()]
    failures, choices = imported(modules, layer=True)
    if failures:
        assert failures.keys() == imported(list(failures), layer=False)[0].keys(), failures
    assert choices.items() <= {"bitsandbytes": "CPU", "liger_kernel": "npu", "mmengine": False, "triton": False}.items()
    assert {"bitsandbytes", "liger_kernel"} <= choices.keys()


@pytest.mark.parametrize(
    ("module", "told_cuda"),
    [
        *((f"{name}.utils", False) for name in ("vllm", "sglang", "torchaudio", "mmcv", "fla")),
        *((f"{name}.utils", True) for name in ("timm", "kornia", "torchtune", "lightning", "triton_examples")),
    ],
)
def test_who_is_told_cuda(module, told_cuda):
    space = {"__name__": module, "torch": torch, "x": torch.ones(1, device="cuda")}
    assert eval("torch.cuda.is_available(), x.is_cuda, x.device.type == 'cuda'", space) == (told_cuda,) * 3
