"""Fetches what the emulator needs. torch_npu goes into the cache: installed, it breaks ``import torch``."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from npu_compat.emulator import build, cache, stack
from npu_compat.emulator.errors import EmulatorError
from npu_compat.emulator.guest import packages

# The wheels that the tests run on. Any other torch gets the newest wheel of its release.
_TESTED_TORCH_NPU = {
    "2.13.0": "2.13.0",
    "2.10.0": "2.10.0",
    "2.8.0": "2.8.0.post2",
    "2.7.1": "2.7.1",
    "2.6.0": "2.6.0.post3",
    "2.5.1": "2.5.1",
}
_PYBIND_TAG = re.compile(rb"__pybind11_internals_v\d+_gcc_libstdcpp_cxxabi\d{4}__")


def set_up(environment: Mapping[str, str], say: Callable[[str], None]) -> None:
    """Make the emulator usable from this Python. Whatever is there already is left as it is."""
    stack.require_linux()
    path = stack.module_path(environment)
    torch = stack.installed_torch(path)
    say(f"emulated CANN: {build.cann_home(environment)}")
    if torch is None:
        say(f"installing torch {stack.DEFAULT_TORCH} into {sys.prefix}")
        _install_torch(environment)
        importlib.invalidate_caches()
        if (torch := stack.installed_torch(path)) is None:
            raise EmulatorError("pip installed torch where this Python does not look yet. Run the command again.")
    say(f"torch {torch.version}: {torch.folder}")
    if stack.has_own_torch_npu(torch, path):
        say(f"torch_npu: {packages.find('torch_npu', path)}")
    else:
        for name, folder in packages.missing(str(cache.folder(environment)), torch.release, path).items():
            cache.fill_once(Path(folder), functools.partial(_install_into, name, torch, environment))
            say(f"{name}: {folder}")
    stack.check(environment)


def _pip_install(environment: Mapping[str, str], *arguments: str) -> str | None:
    """None, or what pip said when it failed."""
    if importlib.util.find_spec("pip") is None:
        raise EmulatorError(f"the set-up needs pip. Run `{sys.executable} -m ensurepip`, then try again.")
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.stdout if done.returncode else None


def _install_torch(environment: Mapping[str, str]) -> None:
    # Most of torch's files are never imported, and Python compiles the others as it meets them.
    request = ["--compile" if sys.dont_write_bytecode else "--no-compile", f"torch=={stack.DEFAULT_TORCH}"]
    failure = _pip_install(environment, *request)
    if failure and "No matching distribution found for torch" in failure:
        failure = _pip_install(environment, *request, "--extra-index-url", stack.CPU_INDEX)
    if failure:
        raise EmulatorError(f"pip could not install torch {stack.DEFAULT_TORCH}:\n{failure}")


def _install_into(name: str, torch: stack.Torch, environment: Mapping[str, str], folder: Path) -> None:
    requirement = name
    if name == "torch_npu":
        requirement += "==" + _TESTED_TORCH_NPU.get(torch.release, f"{torch.release}.*")
    if failure := _pip_install(environment, "--no-deps", "--target", str(folder), requirement):
        raise EmulatorError(f"pip could not install {requirement}, which torch {torch.version} needs here:\n{failure}")
    if name == "torch_npu":
        share_pybind_types(torch.folder, folder / name)


def share_pybind_types(torch_folder: Path, torch_npu_folder: Path) -> None:
    """Lets our copy of torch_npu see the Python classes of a torch from another GCC, such as conda-forge's.

    Before version 3, pybind11 keeps its classes under a key that holds the compiler's ABI revision. With two
    different keys, ``import torch_npu`` crashes.
    """
    wanted = _PYBIND_TAG.search((torch_folder / "lib" / "libtorch_python.so").read_bytes())
    if wanted is None:
        return
    other_revisions = re.compile(re.escape(wanted[0][: -len("0000__")]) + rb"\d{4}__")
    for library in torch_npu_folder.rglob("*.so"):
        contents = library.read_bytes()
        if (changed := other_revisions.sub(wanted[0], contents)) != contents:
            library.write_bytes(changed)
