"""Makes transformers find the flash_attn stand-in. Its own checks want a CUDA device, and remember their answers."""
# https://github.com/huggingface/transformers/blob/v4.57.6/src/transformers/utils/import_utils.py#L1199

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core.edits import Edits


def answer(edits: Edits) -> None:
    checks = sys.modules["transformers.utils.import_utils"]
    # Modules imported from now on keep our functions for good, so they must know when the layer is off.
    is_on = [True]
    edits.on_undo(is_on.clear)

    def stand_in_first(minimum: str | None) -> Callable[[Any], Callable[..., bool]]:
        def wrapper_of(original: Any) -> Callable[..., bool]:
            def check(*args: Any, **kwargs: Any) -> bool:
                found = _stand_in_version() if is_on else None
                if found is None:
                    return bool(original(*args, **kwargs))
                wanted = minimum or (args[0] if args else kwargs["library_version"])
                return bool(checks.version.parse(found) >= checks.version.parse(wanted))

            if hasattr(original, "cache_clear"):
                vars(check)["cache_clear"] = original.cache_clear
            return check

        return wrapper_of

    minimums = {
        "is_flash_attn_2_available": "2",
        "is_flash_attn_greater_or_equal_2_10": "2.1.0",
        "is_flash_attn_greater_or_equal": None,
    }
    for name, minimum in minimums.items():
        if hasattr(checks, name):
            edits.wrap(checks, name, stand_in_first(minimum))


def _stand_in_version() -> str | None:
    """None if the stand-in is switched off."""
    import importlib.metadata

    from npu_compat.standins.metadata import StandInDistribution

    try:
        found = importlib.metadata.distribution("flash_attn")
    except importlib.metadata.PackageNotFoundError:
        return None
    return found.version if isinstance(found, StandInDistribution) else None
