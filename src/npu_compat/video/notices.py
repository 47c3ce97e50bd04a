"""Tells the user that a file is not what it claims to be."""

import warnings

from npu_compat.core import callers


def warn(message: str) -> None:
    warnings.warn_explicit(f"npu_compat: {message}", RuntimeWarning, *callers.user_line())
