"""Whether this machine has Ascend cards, found without importing torch or starting one."""

from __future__ import annotations

import os
import sys

DEVICE_FOLDER = "/dev"
EMULATED_VARIABLE = "NPU_COMPAT_EMULATED"
DEFAULT_EMULATED_CARDS = 2

NO_CARD = "no Ascend card was found. To rehearse without one, use `npu-compat run --emulate`."
_REMEDY = (
    "Install CANN and source its set_env.sh, then install a CPU build of torch and the torch_npu of the same "
    "version (`pip install torch_npu==<your torch version>`). `npu-compat doctor` checks the result."
)
MISSING_TORCH_NPU = f"this machine has Ascend cards, but torch_npu is not installed. {_REMEDY}"


def unusable_torch_npu(error: BaseException) -> str:
    cause = error.__cause__ or error
    return f"this machine has Ascend cards, but torch_npu does not load ({type(cause).__name__}: {cause}). {_REMEDY}"


def device_files() -> list[str]:
    """The /dev/davinciN files, one for each device that the driver exposes."""
    try:
        entries = os.listdir(DEVICE_FOLDER)
    except OSError:
        return []
    return sorted(name for name in entries if name.startswith("davinci") and name[len("davinci") :].isdigit())


def driver_card_count() -> int | None:
    """What the driver's library counts, before any visible-device list. None if it does not answer."""
    import ctypes

    count = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libascend_hal.so").drvGetDevNum(ctypes.byref(count))
    except (OSError, AttributeError):
        return None
    return None if failed else count.value


def has_card() -> bool:
    return bool(device_files() or is_emulated() or driver_card_count())


def card_has_started() -> bool:
    try:
        return bool(sys.modules["torch_npu.npu"].is_initialized())
    except Exception:  # torch_npu is not imported, or another thread is part-way through importing it.
        return False


def is_emulated() -> bool:
    return bool(os.environ.get(EMULATED_VARIABLE))
