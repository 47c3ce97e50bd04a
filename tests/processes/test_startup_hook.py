"""The start-up hook. Most children here look for torch without importing it, which is enough to fire the hook."""

import json
import os
import shutil
import sys
import venv
from pathlib import Path

import pytest

import npu_compat
from npu_compat.core import hardware
from npu_compat.processes import startup
from support import card_environment, laptop_environment, python, run

HOOK = Path(startup.__file__).parent / "hook"
HAS_LAYER = """
import importlib.util, sys
importlib.util.find_spec("torch")
print("npu_compat" in sys.modules and sys.modules["npu_compat"].status()["active"])
"""


def hooked(**variables):
    return startup.environment_with_layer(card_environment(**variables))


def in_front(environment, *folders):
    return {**environment, "PYTHONPATH": os.pathsep.join([*map(str, folders), environment["PYTHONPATH"]])}


def folder_with(parent, name, source):
    parent.mkdir(exist_ok=True)
    (parent / name).write_text(source)
    return parent


@pytest.fixture
def other_python(tmp_path):
    """An environment in which nothing is installed."""
    venv.create(tmp_path / "venv", symlinks=True)
    return tmp_path / "venv" / "bin" / "python"


def test_every_kind_of_child_computes_on_the_card(tmp_path):
    (tmp_path / "child.py").write_text("""
import torch
from support import on_card

def work():
    on_card(torch.ones(1).cuda())

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, _):
        return torch.cuda.device_count()
""")
    (tmp_path / "job.py").write_text("""
if __name__ == "__main__":
    import npu_compat
    import multiprocessing, torch, child
    process = multiprocessing.get_context("forkserver").Process(target=child.work)
    process.start()
    process.join()
    assert process.exitcode == 0
    print(list(torch.utils.data.DataLoader(child.Rows(), None, num_workers=1, multiprocessing_context="spawn")))
""")
    assert run(sys.executable, "job.py", cwd=tmp_path).stdout == "[2]\n"


def test_a_grandchild_gets_the_layer_through_a_shell_until_deactivate():
    source = f"""
        import npu_compat, os, shlex, sys
        line = shlex.join([sys.executable, "-c", {HAS_LAYER!r}])
        os.system(line)
        npu_compat.deactivate()
        os.system(line)
        npu_compat.activate()
        os.system(line)
    """
    for environment in (card_environment(), hooked()):
        assert python(source, env=environment).stdout.split() == ["True", "False", "True"]


def test_deactivate_restores_the_environment_and_keeps_what_the_script_added():
    source = """
        import os
        before = dict(os.environ)
        import npu_compat
        assert os.environ["ASCEND_RT_VISIBLE_DEVICES"] == "1"
        os.environ["PATH"] += ":/added"
        npu_compat.deactivate()
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        assert dict(os.environ) == {**before, "PATH": before["PATH"] + ":/added", "NCCL_SOCKET_IFNAME": "lo"}
    """
    python(source, env=card_environment(CUDA_VISIBLE_DEVICES=1, CUDA_LAUNCH_BLOCKING=1))


def test_a_process_that_never_uses_torch_imports_only_the_hook():
    listing = "import sys; print(sorted(sys.modules)); print(sys.path)"
    plain, with_hook = (python(listing, env=env).stdout.splitlines() for env in (card_environment(), hooked()))
    assert set(eval(with_hook[0])) - set(eval(plain[0])) == {"npu_compat_hook"}
    assert with_hook[1] == plain[1]


@pytest.mark.parametrize(
    "question",
    [
        "importlib.util.find_spec('flash_attn').name",
        "importlib.util.find_spec('torchcodec').name",
        "importlib.util.find_spec('decord').name",
        "importlib.metadata.version('flash-attn')",
    ],
)
def test_stand_ins_are_found_before_torch_is_imported(question):
    source = f"import importlib.metadata, importlib.util; print({question})"
    assert python(source, env=hooked()).stdout == python(f"import npu_compat; {source}").stdout


def test_each_stand_in_fires_the_hook():
    standins = Path(npu_compat.__file__).parent / "standins"
    supplied = json.loads(
        python("import json, sys; print(json.dumps([*sys.modules['npu_compat_hook'].SUPPLIED]))", env=hooked()).stdout
    )
    assert set(supplied) == {path.parent.name for path in standins.glob("*/__init__.py")}


def test_the_users_sitecustomize_runs_once_and_keeps_its_name(tmp_path):
    theirs = folder_with(tmp_path, "sitecustomize.py", "print('theirs ran'); ANSWER = 42")
    environment = startup.environment_with_layer(in_front(card_environment(), theirs))
    output = python(f"import sitecustomize; print(sitecustomize.ANSWER)\n{HAS_LAYER}", env=environment).stdout
    assert output.splitlines() == ["theirs ran", "42", "True"]


CHAINS_TO_ANY_OTHER = """
import importlib.machinery, importlib.util, os, sys
print("theirs ran")
others = [p for p in sys.path if p != os.path.dirname(__file__)]
spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
if spec:
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_sitecustomize_that_chains_makes_no_loop(tmp_path, ours_first):
    theirs = folder_with(tmp_path, "sitecustomize.py", CHAINS_TO_ANY_OTHER)
    environment = in_front(hooked(), theirs)
    done = python(HAS_LAYER, env=startup.environment_with_layer(environment) if ours_first else environment)
    assert done.stdout.splitlines() == ["theirs ran", "True"]
    assert "sitecustomize" not in done.stderr


def test_a_broken_sitecustomize_is_reported_and_the_layer_still_comes(tmp_path):
    theirs = folder_with(tmp_path, "sitecustomize.py", "raise KeyError('their fault')")
    done = python(HAS_LAYER, env=startup.environment_with_layer(in_front(card_environment(), theirs)))
    assert "their fault" in done.stderr
    assert done.stdout == "True\n"


def test_an_environment_without_torch_npu_is_left_alone(tmp_path, other_python):
    packages = folder_with(tmp_path / "packages", "torch.py", "")
    environment = {
        **hooked(NPU_COMPAT_REQUIRE=1, USE_TF=0, _NPU_COMPAT_SET_USE_TF=0),
        "PYTHONPATH": f"{HOOK}:{packages}",
    }
    source = "import os, sys, torch; print('npu_compat' in sys.modules, os.environ.get('USE_TF'))"
    done = run(other_python, "-c", source, env=environment)
    assert (done.stdout, done.stderr) == ("False None\n", "")


def test_another_environment_with_torch_npu_borrows_the_layer_and_nothing_else(tmp_path, other_python):
    packages = folder_with(tmp_path / "packages", "torch_npu.py", "")
    source = f"{HAS_LAYER}print(importlib.util.find_spec('pytest'))"
    done = run(other_python, "-c", source, env={**hooked(), "PYTHONPATH": f"{HOOK}:{packages}"})
    assert done.stdout.split() == ["True", "None"]


def test_the_pth_file_keeps_the_hook_when_pythonpath_is_overwritten(tmp_path, other_python):
    site = next((tmp_path / "venv").glob("lib/*/site-packages"))
    shutil.copy(HOOK / "npu_compat.pth", site)
    (site / "npu_compat").symlink_to(HOOK.parent.parent)
    (site / "torch_npu.py").touch()
    theirs = str(folder_with(tmp_path / "repository", "sitecustomize.py", "print('theirs ran')"))

    def output(environment, *flags):
        return run(other_python, *flags, "-c", HAS_LAYER, env={**environment, "PYTHONPATH": theirs}).stdout.splitlines()

    assert output(hooked()) == ["theirs ran", "True"]
    assert output(card_environment()) == ["theirs ran", "False"]
    assert output(hooked(), "-I") == ["False"]


@pytest.mark.parametrize("flag", ["-I", "-S", "-E"])
def test_an_isolated_python_starts_as_it_would(flag):
    done = run(sys.executable, flag, "-c", "import sys; print('npu_compat_hook' in sys.modules)", env=hooked())
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_require_stops_only_the_children_that_use_torch():
    environment = startup.environment_with_layer(laptop_environment(NPU_COMPAT_REQUIRE=1))
    assert python("print('a helper')", env=environment).stderr == ""
    twice = "try:\n  import torch\nexcept RuntimeError:\n  print('refused')\nimport torch"
    done = python(twice, env=environment, status=1)
    assert done.stdout == "refused\n"
    assert "RuntimeError: NPU_COMPAT_REQUIRE=1, but no Ascend card" in done.stderr


def test_the_layer_can_be_switched_off_for_one_child():
    assert python(HAS_LAYER, env=hooked(NPU_COMPAT=0)).stdout == "False\n"


def test_adding_the_layer_twice_changes_nothing():
    assert startup.environment_with_layer(hooked()) == hooked()


def test_a_machine_without_npus_keeps_its_nvidia_smi(monkeypatch):
    monkeypatch.setattr(hardware, "has_card", lambda: False)
    assert startup.environment_with_layer({"PATH": "/usr/bin"})["PATH"] == "/usr/bin"
    emulated = startup.environment_with_layer({"PATH": "/usr/bin", "NPU_COMPAT_EMULATED": "2"})
    assert shutil.which("nvidia-smi", path=emulated["PATH"]) == str(HOOK.parent / "bin" / "nvidia-smi")
    source = "import os; before = dict(os.environ); import npu_compat; assert os.environ == before"
    python(source, env=laptop_environment())
