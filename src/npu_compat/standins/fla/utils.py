"""The one helper of flash-linear-attention that model code imports."""

from collections.abc import Callable
from typing import Any


def tensor_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Caches nothing. The real one knows a tensor by its identity, and so misses a change to its values."""
    return function
