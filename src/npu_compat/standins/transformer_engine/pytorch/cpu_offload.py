"""Offloading activations is not supplied. Megatron asks for its context even when it is off."""

import contextlib
from typing import Any

from npu_compat.standins.absent import refusal


def get_cpu_offload_context(enabled: bool = False, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    if enabled:
        raise refusal("Transformer Engine's CPU offloading", "--cpu-offloading-num-layers")
    return contextlib.nullcontext(), lambda tensor: tensor
