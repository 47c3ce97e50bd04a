"""Where the cache keeps torch_npu. Each Python looks up its own, so one with another torch is left alone."""

from __future__ import annotations

import os
import sys

CACHE_VARIABLE = "NPU_COMPAT_EMULATED_CACHE"

# What torch_npu imports beyond torch's own requirements: distribution and module.
_DEPENDENCIES = {"numpy": "numpy", "pyyaml": "yaml", "setuptools": "setuptools"}


def find(package: str, path: list[str]) -> str | None:
    """The folder of an installed package."""
    folders = (os.path.join(entry, package) for entry in path)
    return next((folder for folder in folders if os.path.isfile(os.path.join(folder, "__init__.py"))), None)


def version_facts(torch_folder: str) -> dict[str, str]:
    """The strings in torch/version.py, such as ``__version__`` and ``cuda``."""
    try:
        with open(os.path.join(torch_folder, "version.py"), encoding="utf-8") as file:
            assignments = [line.partition("=") for line in file]
    except OSError:
        return {}
    values = {name.partition(":")[0].strip(): value.strip() for name, _, value in assignments}
    return {name: value[1:-1] for name, value in values.items() if value.startswith(("'", '"'))}


def release(version: str) -> str:
    """2.13.0 of 2.13.0+cpu."""
    return ".".join(version.partition("+")[0].split(".")[:3])


def missing(cache: str, torch_release: str, path: list[str]) -> dict[str, str]:
    """torch_npu and those of its dependencies that `path` lacks, each with its folder in the cache."""
    parent = os.path.join(cache, f"{sys.implementation.cache_tag}-{os.uname().machine}")
    lacking = [name for name, module in _DEPENDENCIES.items() if find(module, path) is None]
    return {
        "torch_npu": os.path.join(parent, f"torch_npu-{torch_release}"),
        **{name: os.path.join(parent, name) for name in lacking},
    }


def cached_folders(cache: str | None, path: list[str]) -> list[str]:
    """What to add to `path` so that torch_npu can be imported."""
    torch = find("torch", path)
    if not cache or torch is None or find("torch_npu", path):
        return []
    facts = version_facts(torch)
    folders = list(missing(cache, release(facts.get("__version__", "")), path).values())
    is_cpu_build = not any(facts.get(accelerator) for accelerator in ("cuda", "hip", "xpu"))
    return folders if is_cpu_build and all(map(os.path.isdir, folders)) else []
