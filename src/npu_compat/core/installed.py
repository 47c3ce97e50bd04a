"""What an installed package holds, found without importing it."""

import importlib.util
import os
import re
import sys


def has_folder(package: str, folder: str) -> bool:
    spec = importlib.util.find_spec(package)
    homes = (spec and spec.submodule_search_locations) or ()
    return any(os.path.isdir(os.path.join(home, folder)) for home in homes)


def has_triton_ascend() -> bool:
    """triton-ascend installs itself as `triton`, with one more back end."""
    return has_folder("triton", "backends/ascend")


def torch_version() -> str | None:
    if version := getattr(sys.modules.get("torch"), "__version__", None):
        return str(version)
    try:
        spec = importlib.util.find_spec("torch")
        with open(os.path.join(os.path.dirname((spec and spec.origin) or ""), "version.py"), encoding="utf-8") as file:
            found = re.search(r"""^__version__ = ['"](.+?)['"]""", file.read(), re.MULTILINE)
    except (OSError, ValueError):
        return None
    return found[1] if found else None
