"""FP8 is always off. Asking for it raises, since a silent 16-bit run would not be the run that was asked for."""

import contextlib
from typing import Any

from npu_compat.standins.absent import refusal

_FLAGS = "--fp8-format and --fp4-format, or the `fp8` and `fp4` of its config"


def check_fp8_support() -> tuple[bool, str]:
    return False, "npu_compat does not support Transformer Engine's FP8 on the NPU."


check_mxfp8_support = check_fp8_block_scaling_support = check_nvfp4_support = check_fp8_support


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return check_fp8_support() if return_reason else False


def fp8_autocast(enabled: bool = True, calibrating: bool = False, *args: Any, **kwargs: Any) -> Any:
    if enabled or calibrating:
        raise refusal("Transformer Engine's FP8 (fp8_autocast with enabled=True)", _FLAGS)
    return _off()


def fp8_model_init(enabled: bool = True, *args: Any, **kwargs: Any) -> Any:
    if enabled:
        raise refusal("FP8 weights (fp8_model_init with enabled=True)", f"--fp8-param-gather, {_FLAGS}")
    return _off()


autocast, quantized_model_init = fp8_autocast, fp8_model_init


@contextlib.contextmanager
def _off() -> Any:
    yield


class FP8GlobalStateManager:
    is_fp8_available = staticmethod(check_fp8_support)

    @staticmethod
    def is_fp8_enabled() -> bool:
        return False

    is_fp8_calibration = with_fp8_parameters = is_fp8_enabled
