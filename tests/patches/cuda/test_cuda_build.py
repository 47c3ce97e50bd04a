"""``torch.version.cuda``, and the error for the functions that only a CUDA build of torch has."""

import sys
from types import ModuleType

import pytest
import torch


def run_as(module, source):
    namespace = {"__name__": module, "torch": torch}
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize("question", ["answer = torch.version.cuda", "from torch.version import cuda as answer"])
@pytest.mark.parametrize(
    ("module", "imports", "is_told"),
    [
        ("__main__", "", True),
        ("torchtune.training", "import os", True),
        ("torch.utils.cpp_extension", "", False),
        ("torchvision.extension", "", False),
        ("__main__", "from torch.utils.cpp_extension import CUDAExtension", False),
        ("__main__", "from setuptools import setup", False),
        ("kernels_of_mine", "from torch.utils import cpp_extension", False),
        ("loader", "import ctypes", False),
    ],
)
def test_who_is_told_a_cuda_version(question, module, imports, is_told):
    answer = run_as(module, f"{imports}\n{question}")["answer"]
    assert int(answer.split(".")[0]) >= 12 if is_told else answer is None


def test_a_package_with_compiled_libraries_is_told_no_version(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "kernels_cuda126.so").touch()
    package = ModuleType("compiled_package")
    package.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    assert run_as("compiled_package.loader", "answer = torch.version.cuda")["answer"] is None
    assert torch.version.hip is None and not hasattr(torch.version, "anything")


def test_the_version_can_be_read_in_a_compiled_function():
    compiled = torch.compile(lambda x: x + (1 if torch.version.cuda else 2), backend="eager", fullgraph=True)
    assert compiled(torch.zeros(1)).item() == 1


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("torch._C._cuda_getCurrentRawStream(0)", AttributeError),
        ("from torch._C import _cuda_getCurrentRawStream", ImportError),
        ("torch.cuda._sleep(1)", AttributeError),
    ],
)
def test_the_error_names_the_package_and_the_remedy(source, error):
    with pytest.raises(error, match=r"_cuda_.*fast_kernels needs NVIDIA's runtime.*NPU_COMPAT_NATIVE=fast_kernels"):
        run_as("fast_kernels.backend", source)
    with pytest.raises(error, match=r"triton needs NVIDIA's runtime.*Switch off"):
        run_as("triton.runtime", source)


def test_probes_still_find_nothing():
    assert not hasattr(torch._C, "_cuda_getDeviceCount") and not hasattr(torch._C, "anything")
