"""What an installed package holds, found without importing it."""

import importlib.util
import os


def has_folder(package: str, folder: str) -> bool:
    spec = importlib.util.find_spec(package)
    homes = (spec and spec.submodule_search_locations) or ()
    return any(os.path.isdir(os.path.join(home, folder)) for home in homes)


def has_triton_ascend() -> bool:
    """triton-ascend installs itself as `triton`, with one more back end."""
    return has_folder("triton", "backends/ascend")
