"""Compiles the emulated CANN into the cache."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from npu_compat.emulator import cache
from npu_compat.emulator.errors import EmulatorError

_SOURCES = Path(__file__).with_name("cann")
_FLAGS = ("-std=c++17", "-O1", "-ftree-vectorize", "-fwrapv", "-fPIC", "-shared", "-pthread")
# One library answers to all the names that torch_npu and the layer load.
_LIBRARY = "libascendcl.so"
_OTHER_NAMES = (
    "ascend_hal", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "hccl", "msprofiler", "nnopbase", "opapi",
)  # fmt: skip
# torch_npu refuses a CANN folder without these.
_FOLDERS = ("lib64", "opp", "runtime", "compiler")
# torch_npu 2.10 and older reads CANN's version from this file. Without one, optimizers skip their foreach kernels.
_INSTALL_INFO = ("ascend_emulated_install.info", "version=8.3.RC1\n")


def cann_home(environment: Mapping[str, str]) -> Path:
    """The folder that stands for a CANN installation, built if this is its first use."""
    digest = hashlib.sha256(repr((_FLAGS, _OTHER_NAMES, _INSTALL_INFO, os.confstr("CS_GNU_LIBC_VERSION"))).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    home = cache.folder(environment) / f"cann-{os.uname().machine}-{digest.hexdigest()[:16]}"
    cache.fill_once(home, lambda draft: _compile(draft, environment))
    return home


def _compiler(environment: Mapping[str, str]) -> list[str]:
    chosen = shlex.split(environment.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0], path=environment.get("PATH")):
            return command
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none of c++, g++ and clang++ is on PATH"
    raise EmulatorError(
        f"the emulator needs a C++ compiler, and {missing}. "
        "Install one (`apt install g++` or `dnf install gcc-c++`), or name it in CXX."
    )


def _compile(home: Path, environment: Mapping[str, str]) -> None:
    compiler = _compiler(environment)
    for name in _FOLDERS:
        (home / name).mkdir()
    (home / _INSTALL_INFO[0]).write_text(_INSTALL_INFO[1])
    # As one unit, the standard headers are read once.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(_SOURCES.glob("*.cpp")))
    command = [*compiler, *_FLAGS, f"-I{_SOURCES}", "-x", "c++", "-", "-o", str(home / "lib64" / _LIBRARY)]
    done = subprocess.run(command, input=unit, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise EmulatorError(f"{compiler[0]} could not build the emulator, which needs C++17:\n{done.stderr}")
    for name in _OTHER_NAMES:
        (home / "lib64" / f"lib{name}.so").symlink_to(_LIBRARY)
