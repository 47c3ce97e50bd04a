"""Makes CUDA_VISIBLE_DEVICES select cards."""

from __future__ import annotations

import os

from npu_compat.core import hardware, routes, settings
from npu_compat.core.edits import Edits
from npu_compat.core.table import Conflict
from npu_compat.processes import cards, derived, visible_devices
from npu_compat.processes.visible_devices import ASCEND, CUDA, Selection


def selection_now() -> Selection:
    return visible_devices.selection(os.environ, cards.count())


def _announce(chosen: Selection) -> None:
    if chosen.error and settings.card_required():
        raise Conflict(f"NPU_COMPAT_REQUIRE=1, but {chosen.error}")
    if message := chosen.error or chosen.notice:
        routes.fallback(_kind_of_notice(chosen), message.partition(" ")[0], message)


def _kind_of_notice(chosen: Selection) -> routes.Kind:
    if chosen.error:
        return "cpu"
    on_cuda = visible_devices.parse_cuda(os.environ.get(CUDA, ""), cards.count())
    return "costly" if len(chosen.ids) < len(on_cuda.ids) else "changed"


def _follow_cuda_list() -> None:
    if derived.chosen_by_user(ASCEND):
        _announce(selection_now())
    elif hardware.card_has_started():
        # As on CUDA, a change no longer affects this process. Child processes derive their own Ascend list.
        in_use = visible_devices.selection({CUDA: os.environ[ASCEND]} if ASCEND in os.environ else {}, cards.count())
        if CUDA in os.environ and selection_now().ids != in_use.ids:
            why = f"{CUDA} was changed after the card started, so it applies only to processes started from now on."
            routes.fallback("changed", f"{CUDA} set late", why)
    elif CUDA in os.environ:
        chosen = selection_now()
        derived.offer(ASCEND, chosen.as_list())
        _announce(chosen)
    else:
        derived.offer(ASCEND, None)


def _sort_ascend_list() -> None:
    """Launchers write the Ascend list from options such as ``--gpu_ids 1,0``, which CANN would read as no card."""
    value = os.environ.get(ASCEND, "")
    if (ordered := visible_devices.in_ascending_order(value)) != value:
        chosen = visible_devices.selection({ASCEND: value}, cards.count())
        os.environ[ASCEND] = ordered
        _announce(chosen)


def follow_cuda_variable(edits: Edits) -> None:
    # Libraries call npu.is_available() on import. Without this variable, that starts CANN and freezes the card list.
    derived.offer_until_undone(edits, "PYTORCH_HAL_BASED_NPU_CHECK", "1")
    rules = [derived.Rule((ASCEND,), ASCEND, _sort_ascend_list), derived.Rule((CUDA,), ASCEND, _follow_cuda_list)]
    derived.follow(edits, rules)
