"""Building and installing, in an empty environment whose torch and pip are stand-ins."""

import json
import os
import subprocess
import venv
from pathlib import Path

import pytest

import npu_compat
from npu_compat.emulator import installer
from support import laptop_environment, run

# Lays out what was asked for, and has torch only on an extra index unless INDEX_HAS_TORCH is set.
PIP = """
import json, os, pathlib, sys
words, site = sys.argv[1:], pathlib.Path(__file__).parents[1]
with open(site / "requests", "a") as log:
    print(json.dumps(words), file=log)
if "--target" in words:
    name = words[-1].partition("==")[0]
    if name == os.environ.get("INDEX_LACKS"):
        sys.exit(f"ERROR: No matching distribution found for {words[-1]}")
    package = pathlib.Path(words[words.index("--target") + 1], name)
elif "--extra-index-url" in words or os.environ.get("INDEX_HAS_TORCH"):
    package = site / "torch"
else:
    sys.exit("ERROR: No matching distribution found for torch==2.13.0+cpu")
(package / "lib").mkdir(parents=True)
(package / "lib" / "libtorch_python.so").touch()
(package / "__init__.py").touch()
(package / "version.py").write_text("__version__ = '2.13.0+cpu'\\ncuda: Optional[str] = None")
"""
# Slow enough that builds overlap, unless they wait for each other.
COMPILER = '#!/bin/sh\necho >> "$0.calls"; sleep 0.3; for out; do :; done; echo library > "$out"\n'


class Machine:
    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.python = folder, folder / "venv/bin/python"
        self.site = next(folder.glob("venv/lib/python*/site-packages"))
        (self.site / "npu_compat").symlink_to(Path(npu_compat.__file__).parent)
        self.add("pip", **{"__main__.py": PIP})
        (folder / "c++").write_text(COMPILER)
        (folder / "c++").chmod(0o755)

    def add(self, package, **files):
        (self.site / package).mkdir(exist_ok=True)
        for name, text in {"__init__.py": "", **files}.items():
            (self.site / package / name).write_text(text)

    def add_torch(self, version="2.13.0+cpu", cuda=None):
        self.add("torch", **{"version.py": f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}"})

    def environment(self, **variables):
        return laptop_environment(**{"XDG_CACHE_HOME": self.folder / "cache", "CXX": self.folder / "c++", **variables})

    def cli(self, *arguments, status=0, **variables):
        return run(self.python, "-m", "npu_compat", *arguments, status=status, env=self.environment(**variables))

    def requests(self):
        return [json.loads(line) for line in (self.site / "requests").read_text().splitlines()]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("index_has_torch", [True, False])
def test_the_configured_indexes_are_asked_for_torch_first(machine, index_has_torch):
    machine.cli("emulator", "setup", INDEX_HAS_TORCH=index_has_torch or None)
    for_torch = [words for words in machine.requests() if "torch==2.13.0+cpu" in words]
    assert ["--extra-index-url" in words for words in for_torch] == ([False] if index_has_torch else [False, True])


def test_torch_npu_is_seen_only_under_emulation_and_by_the_torch_that_it_fits(machine):
    assert "npu-compat emulator setup" in machine.cli("run", "--emulate", "true", status=2).stderr
    machine.cli("emulator", "setup")
    asked = len(machine.requests())
    machine.cli("emulator", "setup")
    assert len(machine.requests()) == asked

    look = ["-c", "import importlib.util; print(bool(importlib.util.find_spec('torch_npu')))"]
    assert run(machine.python, *look, env=machine.environment()).stdout == "False\n"
    assert machine.cli("run", "--emulate", "python", *look).stdout == "True\n"
    other = Machine(machine.folder / "other")
    other.add_torch("2.10.0")
    assert machine.cli("run", "--emulate", other.python, *look).stdout == "False\n"


def test_a_failed_download_is_reported_and_can_be_tried_again(machine):
    errors = machine.cli("emulator", "setup", status=2, INDEX_LACKS="torch_npu").stderr
    assert "No matching distribution found for torch_npu==2.13.0" in errors
    assert "needs the torch_npu for torch 2.13.0+cpu" in machine.cli("run", "--emulate", "true", status=2).stderr
    machine.cli("emulator", "setup")
    machine.cli("run", "--emulate", "true")


@pytest.mark.parametrize("command", [("emulator", "setup"), ("run", "--emulate", "echo", "ran")])
def test_what_is_wrong_is_said_before_anything_runs(machine, command):
    def error(**variables):
        done = machine.cli(*command, status=2, **variables)
        assert "ran" not in done.stdout.split()
        return done.stderr

    machine.add("torch_npu")
    machine.add_torch("2.13.0+cu130", cuda="13.0")
    assert "is a CUDA build" in error()
    machine.add_torch()
    assert "needs a C++ compiler" in error(CXX=None, PATH=machine.site)
    assert "could not build the emulator" in error(CXX="false")
    assert "XDG_CACHE_HOME" in error(XDG_CACHE_HOME=os.devnull)
    machine.add("torch_npu-2.10.0.dist-info", METADATA="Name: torch_npu\nVersion: 2.10.0")
    assert "torch_npu 2.10.0 does not fit torch 2.13.0+cpu" in error()


@pytest.mark.parametrize("command", [("emulator", "setup"), ("run", "--emulate", "true")])
def test_a_torch_that_would_crash_torch_npu_is_named(machine, command):
    def build(package, library, pybind, string):
        (machine.site / package / "lib").mkdir(exist_ok=True)
        contents = f"_ZN3c106detail14torchCheckFailEPKcS2_jRK{string}\0__pybind11_internals_{pybind}__\0"
        (machine.site / package / "lib" / library).write_text(contents)

    machine.add_torch()
    machine.add("torch_npu")
    build("torch_npu", "libtorch_npu.so", "v4_gcc", "NSt7__cxx11")
    build("torch", "libtorch_python.so", "v11_system", "NSt7__cxx11")
    assert "its pybind11 ABI is v11_system, and torch_npu's is v4_gcc" in machine.cli(*command, status=2).stderr
    build("torch", "libtorch_python.so", "v4_gcc", "Ss")
    assert "its C++ string ABI is pre-C++11, and torch_npu's is C++11" in machine.cli(*command, status=2).stderr
    build("torch", "libtorch_python.so", "v4_gcc", "NSt7__cxx11")
    machine.cli(*command)


def test_first_uses_at_the_same_time_share_one_build(machine):
    machine.add_torch()
    machine.add("torch_npu")
    command = [machine.python, "-m", "npu_compat", "run", "--emulate", "sh", "-c", "cat $ASCEND_HOME_PATH/*/libhccl.so"]
    users = [subprocess.Popen(command, env=machine.environment(), stdout=subprocess.PIPE) for _ in range(4)]
    assert [user.communicate(timeout=60)[0] for user in users] == [b"library\n"] * 4
    assert (machine.folder / "c++.calls").read_text() == "\n"


@pytest.mark.parametrize(
    ("theirs", "after"), [("v5_gcc_libstdcpp_cxxabi1018", "1019"), ("v4_gcc_libstdcpp_cxxabi1018", "1018")]
)
def test_only_the_compiler_s_revision_in_the_pybind_key_is_changed(tmp_path, theirs, after):
    (tmp_path / "lib").mkdir()
    (tmp_path / "npu").mkdir()
    (tmp_path / "lib/libtorch_python.so").write_text("\0__pybind11_internals_v5_gcc_libstdcpp_cxxabi1019__\0")
    (tmp_path / "npu/_C.so").write_text(f"a\0__pybind11_internals_{theirs}__\0b")
    installer.share_pybind_types(tmp_path, tmp_path / "npu")
    assert (tmp_path / "npu/_C.so").read_text() == f"a\0__pybind11_internals_{theirs[:-4]}{after}__\0b"
