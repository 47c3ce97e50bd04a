"""Makes CUDA_VISIBLE_DEVICES select cards."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core import routes, settings
from npu_compat.core.edits import Edits
from npu_compat.core.table import Conflict
from npu_compat.processes import derived

_CUDA, _ASCEND = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"


def _card_has_started() -> bool:
    is_initialized = getattr(sys.modules.get("torch_npu.npu"), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def _selection() -> Any:
    from npu_compat.processes import cards, visible_devices  # Most processes set neither variable.

    return visible_devices.selection(os.environ, cards.count())


def _select_cards() -> None:
    if _CUDA not in os.environ and not derived.chosen_by_user(_ASCEND):
        if not _card_has_started():
            derived.offer(_ASCEND, None)
        return
    chosen = _selection()
    value = ",".join(map(str, chosen.ids))
    if _card_has_started() and not derived.chosen_by_user(_ASCEND):
        # As on CUDA. Children work it out for themselves.
        if value != os.environ.get(_ASCEND, value if len(chosen.ids) == _started_count() else None):
            why = f"{_CUDA} was changed after the card started, so it applies only to processes started from now on."
            routes.fallback("changed", f"{_CUDA} set late", why)
        return
    derived.offer(_ASCEND, value)
    if chosen.error and settings.card_required():
        raise Conflict(f"NPU_COMPAT_REQUIRE=1, but {chosen.error}")
    if message := chosen.error or chosen.notice:
        routes.fallback("cpu" if chosen.error else "changed", message.partition(" ")[0], message)


def _started_count() -> int:
    return int(sys.modules["torch_npu.npu"].device_count())


def follow_cuda_variable(edits: Edits) -> None:
    # Otherwise is_available() starts CANN's runtime, which fixes the choice. Libraries call it as they are imported.
    derived.offer_until_undone(edits, "PYTORCH_HAL_BASED_NPU_CHECK", "1")
    derived.follow(edits, [derived.Rule((_CUDA,), _ASCEND, _select_cards)])
    if derived.chosen_by_user(_ASCEND):
        from npu_compat.processes.visible_devices import in_ascending_order

        if (ordered := in_ascending_order(os.environ[_ASCEND])) != os.environ[_ASCEND]:
            edits.set_item(os.environ, _ASCEND, ordered)


def explain_missing_card(edits: Edits) -> None:
    """CANN says "invalid device ID" or "no NPUs", and names a variable that the user never set."""
    import torch_npu

    def explaining(original: Any) -> Callable[..., Any]:
        def start(*args: Any) -> Any:
            try:
                return original(*args)
            except RuntimeError as error:
                if (_CUDA in os.environ or _ASCEND in os.environ) and not (chosen := _selection()).ids:
                    variable = _ASCEND if derived.chosen_by_user(_ASCEND) else _CUDA
                    cause = chosen.error or f"{variable}={os.environ[variable]} hides every card."
                    raise RuntimeError(f"No CUDA GPUs are available: {cause}") from error
                raise

        return start

    for name in ("_npu_init", "_npu_setDevice"):
        edits.wrap(torch_npu._C, name, explaining)
