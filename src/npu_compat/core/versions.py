"""Version strings as numbers."""

import re


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor number: (4, 57) for "4.57.6", and (8, 3) for "8.3.RC1"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def refusal_of_torch(version: str | None) -> str | None:
    """Why the layer cannot run on this version of torch, or None if it can."""
    numbers = tuple(int(number) for number in re.findall(r"\d+", version or "")[:3])
    if not numbers or numbers >= (2, 5, 1):
        return None
    return f"torch {version} is too old: npu_compat needs torch 2.5.1 or later, with the torch_npu of the same version."
