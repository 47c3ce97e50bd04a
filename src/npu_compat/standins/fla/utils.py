"""The one helper of flash-linear-attention that model code imports."""

from collections.abc import Callable
from typing import Any

from npu_compat.standins.absent import absent_names

__getattr__ = absent_names(__name__)


def tensor_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Caches nothing. The real one knows a tensor by its identity, and so misses a change to its values."""
    return function
