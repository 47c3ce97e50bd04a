"""How the emulator gets into a process: beside other start-up files and import hooks, and never with the layer."""

import os

import pytest

from npu_compat.emulator import session
from npu_compat.processes.startup import environment_with_layer
from support import HELPERS, card_environment, laptop_environment, python


def test_start_up_loads_neither_the_layer_nor_torch():
    source = "import sys; print(sorted({'npu_compat', 'npu_compat_emulator', 'torch'} & set(sys.modules)))"
    assert python(source).stdout == "['npu_compat_emulator']\n"


def test_a_script_that_overwrites_pythonpath_keeps_the_cards(tmp_path):
    source = "import importlib.util; print(importlib.util.find_spec('torch_npu') is not None)"
    assert python(source, env=card_environment(PYTHONPATH=tmp_path)).stdout == "True\n"


@pytest.mark.parametrize("layer_first", [True, False])
def test_every_sitecustomize_runs_once(tmp_path, layer_first):
    (tmp_path / "sitecustomize.py").write_text("print('the user')")
    given = card_environment()
    given["PYTHONPATH"] = given["PYTHONPATH"].replace(str(HELPERS), str(tmp_path))
    source = "import sys; print({'npu_compat_hook', 'npu_compat_emulator'} <= set(sys.modules))"
    with session(2, given if layer_first else environment_with_layer(given)) as environment:
        done = python(source, env=environment_with_layer(environment) if layer_first else environment)
    assert (done.stdout, done.stderr) == ("the user\nTrue\n", "")


@pytest.mark.parametrize("place", [0, 1])
def test_kernels_are_there_when_another_hook_hears_of_torch_npu(tmp_path, place):
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu" / "__init__.py").write_text("print('imported')")
    source = f"""
        import sys, types
        import npu_compat_emulator
        from npu_compat.core.import_watch import ImportWatch

        npu_compat_emulator.registration = types.SimpleNamespace(install=lambda: print("kernels"))
        sys.meta_path.insert({place}, ImportWatch(["torch_npu"], lambda name: print("watch"), print))
        import torch_npu
    """
    assert python(source, cwd=tmp_path, env=card_environment(NPU_COMPAT=0)).stdout == "imported\nkernels\nwatch\n"


def test_counters_need_emulated_cards():
    done = python("import npu_compat.emulator as e; e.counters()", env=laptop_environment(), status=1)
    assert "not on emulated cards" in done.stderr


@pytest.mark.parametrize(("listed", "count"), [(None, 4), ("1,3", 2), ("3,1", 0), ("2,9", 1), ("", 0), ("0,x,1", 1)])
def test_the_visible_list_is_read_as_cann_reads_it(listed, count):
    source = """
        import ctypes
        count = ctypes.c_int()
        ctypes.CDLL("libascendcl.so").aclrtGetDeviceCount(ctypes.byref(count))
        print(count.value)
    """
    with session(4, card_environment(ASCEND_RT_VISIBLE_DEVICES=listed)) as environment:
        assert int(python(source, env=environment).stdout) == count


def test_only_abandoned_session_folders_are_swept(tmp_path):
    given = card_environment(TMPDIR=tmp_path)
    abandoned = tmp_path / "npu-compat-emulated-killed"
    with session(2, given) as running:
        abandoned.mkdir()
        (abandoned / "owner").touch()
        for owner in tmp_path.glob("*/owner"):
            os.utime(owner, (0, 0))
        with session(2, given):
            assert not abandoned.exists()
            assert os.path.isdir(running["NPU_COMPAT_EMULATED_FOLDER"])
    assert not list(tmp_path.iterdir())
