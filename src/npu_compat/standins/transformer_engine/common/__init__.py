"""What Transformer Engine shares between frameworks."""

from . import recipe

__all__ = ["recipe"]
