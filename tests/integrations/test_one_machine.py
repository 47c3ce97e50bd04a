"""A project with a CUDA path and an Ascend path is shown one kind of card, never both."""

import pytest
import torch
from transformers.utils import import_utils

from npu_compat.core import callers, packages
from support import python

QUESTIONS = "torch.cuda.is_available(), tensor.is_cuda, torch.npu.is_available(), utils.is_torch_npu_available()"


def answers(module):
    return eval(QUESTIONS, {"__name__": module, "torch": torch, "utils": import_utils, "tensor": torch.ones(1).cuda()})


@pytest.mark.parametrize("package", packages.CUDA_ONLY)
def test_a_project_that_runs_better_on_its_cuda_path(package):
    assert answers(f"{package}.utils") == (True, True, False, False)


@pytest.mark.parametrize("package", ["groundingdino", "verl", "areal", "xtuner", "colossalai", "veomni", "diffsynth"])
def test_a_project_that_runs_better_on_its_other_path(package):
    assert answers(f"{package}.utils") == (False, False, True, True)


@pytest.mark.parametrize("module", ["__main__", "train", "axolotl_plugins"])
def test_a_users_own_code_still_finds_the_npu(module):
    assert answers(module) == (True, True, True, True)


def test_the_user_can_overrule_the_decision(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(callers.IS_APPLICATION, "axolotl.overruled", False)  # As NPU_COMPAT_NATIVE=axolotl does.
        assert answers("axolotl.overruled") == (False, False, True, True)


@pytest.mark.usefixtures("fresh_compiler")
def test_asking_for_the_npu_keeps_one_graph():
    compiled = torch.compile(lambda x: x + 1 if torch.npu.is_available() else x, backend="eager", fullgraph=True)
    assert compiled(torch.zeros(1)).item() == 1


def test_verl_does_not_take_our_nvidia_smi_for_an_nvidia_card(tmp_path):
    """The platform's class is reduced to its one question: a running `nvidia-smi` counts as an NVIDIA card."""
    folder = tmp_path / "verl" / "plugin" / "platform"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent, folder.parent.parent):
        (package / "__init__.py").touch()
    (folder / "platform_cuda.py").write_text(
        "class PlatformCUDA:\n    def is_platform_available(self, use_smi_check=False):\n        return use_smi_check\n"
    )
    python(f"""
        import os, sys, npu_compat
        from npu_compat.core import callers
        sys.path.insert(0, {str(tmp_path)!r})
        from verl.plugin.platform.platform_cuda import PlatformCUDA

        assert not PlatformCUDA().is_platform_available(use_smi_check=True)
        os.environ["NPU_COMPAT_NATIVE"] = "-verl"
        callers.configure()
        assert PlatformCUDA().is_platform_available(use_smi_check=True)
    """)
