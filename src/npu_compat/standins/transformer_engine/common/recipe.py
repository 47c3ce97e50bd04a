"""FP8 recipes. Programs build them even with FP8 off, and checkpoints name them, so only their use is refused."""

import enum
from typing import Any, NamedTuple


class _FormatHelper(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    E2M1 = _FormatHelper(6, 6)
    E4M3 = _FormatHelper(448, 448)
    E5M2 = _FormatHelper(57344, 57344)
    HYBRID = _FormatHelper(448, 57344)


class _Options:
    def __init__(self, *unnamed: Any, **options: Any) -> None:
        vars(self).update(options)


class MMParams(_Options): ...


class QParams(_Options): ...


class Recipe(_Options): ...


class DelayedScaling(Recipe): ...


class Float8CurrentScaling(Recipe): ...


class Float8BlockScaling(Recipe): ...


class MXFP8BlockScaling(Recipe): ...


class NVFP4BlockScaling(Recipe): ...
