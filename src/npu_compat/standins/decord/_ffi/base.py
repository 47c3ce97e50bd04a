"""Where decord defines its exceptions."""

from ..base import DECORDError, DECORDLimitReachedError

__all__ = ["DECORDError", "DECORDLimitReachedError"]
