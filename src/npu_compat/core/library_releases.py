"""Tells a library that never had a name from one that has renamed it."""

import sys
from typing import Any

from npu_compat.core.table import Lost, Skip
from npu_compat.core.versions import release_of


def predates(package: str, release: tuple[int, int]) -> bool:
    return release_of(sys.modules[package].__version__) < release


def require(module: str, name: str, since: tuple[int, int]) -> Any:
    """Return a module's attribute. Its absence is expected before release `since`, and loses the patch after it."""
    if hasattr(sys.modules[module], name):
        return getattr(sys.modules[module], name)
    if predates(package := module.partition(".")[0], since):
        raise Skip(f"this {package} is older than {since[0]}.{since[1]}")
    raise Lost(f"{module} no longer has {name}")
