"""Version strings as numbers."""

import re


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor number: (4, 57) for "4.57.6", and (8, 3) for "8.3.RC1"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])
