"""Checks that this Python's torch and torch_npu can run on emulated cards, without importing either."""

from __future__ import annotations

import importlib.metadata
import mmap
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from npu_compat.emulator import cache
from npu_compat.emulator.errors import EmulatorError
from npu_compat.emulator.guest import packages

DEFAULT_TORCH = "2.13.0+cpu"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# Where a library's bytes say how it was built: the start of pybind11's key, and of a function that takes a string.
_PYBIND_KEY, _STRING_FUNCTION = b"__pybind11_internals_", b"14torchCheckFailEPKcS2_jRK"


@dataclass(frozen=True)
class Torch:
    version: str
    folder: Path

    @property
    def release(self) -> str:
        return packages.release(self.version)


def module_path(environment: Mapping[str, str]) -> list[str]:
    """Where this Python looks for modules when it is started in `environment`, less the emulator's cache."""
    ours = set(os.environ.get("PYTHONPATH", "").split(os.pathsep))
    cached = os.environ.get(packages.CACHE_VARIABLE) or os.devnull
    fixed = [entry for entry in sys.path if entry not in ours and not entry.startswith(cached)]
    return [*filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)), *fixed]


def require_linux() -> None:
    if sys.platform != "linux":
        raise EmulatorError("the emulator runs only on Linux, like torch_npu. Use a Linux container, or WSL.")


def installed_torch(path: list[str]) -> Torch | None:
    """The torch on `path`, if any. Raises if it is built for another accelerator."""
    found = packages.find("torch", path)
    if found is None:
        return None
    facts = packages.version_facts(found)
    torch = Torch(facts.get("__version__", "of unknown version"), Path(found))
    for key, accelerator in {"cuda": "CUDA", "hip": "ROCm", "xpu": "XPU"}.items():
        if facts.get(key):
            raise EmulatorError(
                f"torch {torch.version} in {torch.folder.parent} is a {accelerator} build, which torch_npu refuses. "
                "The emulator needs a CPU build: make a new virtual environment, install npu-compat there and run "
                "`npu-compat emulator setup`."
            )
    return torch


def has_own_torch_npu(torch: Torch, path: list[str]) -> bool:
    """Whether a torch_npu is importable without the cache. Raises if it is for another torch."""
    if packages.find("torch_npu", path) is None:
        return False
    for installed in importlib.metadata.distributions(name="torch_npu", path=path):
        if installed.version.split(".")[:2] != torch.release.split(".")[:2]:
            raise EmulatorError(
                f"torch_npu {installed.version} does not fit torch {torch.version}. "
                f"Remove it (`pip uninstall torch_npu`), then run `{setup_command()}`."
            )
        break
    return True


def require_same_abi(torch: Torch, torch_npu_folder: Path) -> None:
    """Raise if ``import torch_npu`` would crash, because this torch was built in another way."""
    ours, theirs = _abi(torch.folder / "lib/libtorch_python.so"), _abi(torch_npu_folder / "lib/libtorch_npu.so")
    for part in sorted(ours.keys() & theirs.keys()):
        if ours[part] != theirs[part]:
            raise EmulatorError(
                f"torch {torch.version} in {torch.folder.parent} would crash with the torch_npu in "
                f"{torch_npu_folder.parent}: its {part} is {ours[part]}, and torch_npu's is {theirs[part]}. "
                f"Install PyTorch's own build (`pip install --force-reinstall torch=={torch.release} --index-url "
                f"{CPU_INDEX}`). If that torch_npu is in the emulator's cache, delete it there and run "
                f"`{setup_command()}`."
            )


def _abi(library: Path) -> dict[str, str]:
    if not library.is_file() or not library.stat().st_size:
        return {}
    found = {}
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        if (start := contents.rfind(_PYBIND_KEY + b"v")) >= 0:
            key = contents[start + len(_PYBIND_KEY) : contents.find(b"\0", start)]
            found["pybind11 ABI"] = key.decode(errors="replace").rstrip("_")
        if (start := contents.find(_STRING_FUNCTION)) >= 0:
            is_old = contents[start : start + len(_STRING_FUNCTION) + 2].endswith(b"Ss")
            found["C++ string ABI"] = "pre-C++11" if is_old else "C++11"
    return found


def setup_command() -> str:
    return f"{shlex.quote(sys.executable)} -m npu_compat emulator setup"


def check(environment: Mapping[str, str]) -> None:
    """Raise EmulatorError unless torch_npu will load."""
    require_linux()
    path = module_path(environment)
    torch = installed_torch(path)
    missing = "a CPU build of torch, and torch_npu"
    if torch is not None:
        if not has_own_torch_npu(torch, path):
            cached = list(packages.missing(str(cache.folder(environment)), torch.release, path).values())
            path = cached if all(map(os.path.isdir, cached)) else []
        if folder := packages.find("torch_npu", path):
            require_same_abi(torch, Path(folder))
            return
        missing = f"the torch_npu for torch {torch.version}"
    raise EmulatorError(
        f"the emulator needs {missing}. Run `npu-compat emulator setup` (that is, `{setup_command()}`)."
    )
