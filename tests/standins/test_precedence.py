"""An installed copy gives way to a stand-in only if it needs CUDA or cannot load."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest

from npu_compat.core.edits import Edits
from npu_compat.standins import finder
from npu_compat.standins.table import STAND_INS

CUDA_SOURCE = {
    "transformer_engine": "def load():\n    import transformer_engine_torch\n",
    "apex": "def load():\n    import amp_C\n",
    "grouped_gemm": "def load():\n    import grouped_gemm_backend\n",
}
NAMES = {*CUDA_SOURCE, *(name for package in CUDA_SOURCE for name in STAND_INS[package].extensions)}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes a package onto the path of a process that has not yet imported it."""

    def take_modules():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in NAMES}

    def install(package, source="", **submodules):
        (tmp_path / package).mkdir()
        for name, text in {"__init__": source, **submodules}.items():
            (tmp_path / package / f"{name}.py").write_text(text)
        information = tmp_path / f"{package}-7.7.dist-info"
        information.mkdir()
        (information / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 7.7\n")
        importlib.invalidate_caches()

    loaded, edits = take_modules(), Edits()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [each for each in sys.meta_path if type(each).__module__ != finder.__name__])
    for package in CUDA_SOURCE:
        finder.provide(edits, package)
    yield install
    edits.undo()
    take_modules()
    sys.modules.update(loaded)


def is_ours(package):
    answers = {
        finder.is_served(package),
        importlib.metadata.version(package) == STAND_INS[package].version,
        "standins" in importlib.import_module(package).__file__,
        *(importlib.util.find_spec(name) is not None for name in STAND_INS[package].extensions),
    }
    assert len(answers) == 1, "the module, its metadata and its extensions disagree"
    return answers.pop()


@pytest.mark.parametrize("package", CUDA_SOURCE)
def test_nvidias_build_gives_way(package, install):
    install(package, kernels=CUDA_SOURCE[package])
    assert is_ours(package)


@pytest.mark.parametrize("package", CUDA_SOURCE)
def test_a_port_to_ascend_wins(package, install):
    """Huawei's apex is NVIDIA's source with patches."""
    install(package, kernels=CUDA_SOURCE[package], npu="import torch_npu")
    assert not is_ours(package)


def test_another_package_of_the_same_name_wins(install):
    install("apex", "class ReplayActor: ...")
    assert not is_ours("apex")


def test_a_single_file_of_the_same_name_wins(install, tmp_path):
    (tmp_path / "grouped_gemm.py").write_text("mine = True")
    assert importlib.import_module("grouped_gemm").mine


def test_a_copy_that_cannot_load_is_replaced_with_a_notice(install):
    install("apex", "raise OSError('libcudart.so.12: cannot open shared object file')")
    with pytest.warns(UserWarning, match="the installed apex cannot load .libcudart"):
        importlib.import_module("apex")
    assert is_ours("apex")


@pytest.mark.parametrize("rival", ["mindspeed", "megatron_adaptor"])
def test_huaweis_megatron_adapters_find_nothing_in_their_way(rival, install):
    """MindSpeed makes modules of these names where importing them fails."""
    install(rival)
    for name in "transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda":
        assert importlib.util.find_spec(name) is None and not list(importlib.metadata.distributions(name=name))


@pytest.mark.parametrize(("backend", "is_served"), [("nvidia", True), ("ascend", False)])
def test_ascend_kernels_in_triton_need_triton_ascend(backend, is_served, install, tmp_path, monkeypatch):
    monkeypatch.setattr(STAND_INS["grouped_gemm"], "is_triton", True)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    install("grouped_gemm", kernels=CUDA_SOURCE["grouped_gemm"], npu="import torch_npu")
    install("triton")
    (tmp_path / "triton" / "backends" / backend).mkdir(parents=True)
    assert is_ours("grouped_gemm") == is_served
