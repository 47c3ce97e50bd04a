"""CUDA's and NCCL's settings, carried over to the Ascend variables that mean the same."""

from __future__ import annotations

import os
import sys

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.processes import derived

_SWITCH = ("0", "1")
# For each Ascend variable: its CUDA sources, of which the first that is set counts, and the values that it accepts.
# None accepts any value.
# NCCL_BUFFSIZE is left out on purpose: it is in bytes, and HCCL_BUFFSIZE in megabytes.
COPIED: dict[str, tuple[tuple[str, ...], tuple[str, ...] | None]] = {
    "HCCL_SOCKET_IFNAME": (("NCCL_SOCKET_IFNAME",), None),
    "ASCEND_LAUNCH_BLOCKING": (("CUDA_LAUNCH_BLOCKING",), _SWITCH),
    "PYTORCH_NO_NPU_MEMORY_CACHING": (("PYTORCH_NO_CUDA_MEMORY_CACHING",), _SWITCH),
    "TORCH_HCCL_BLOCKING_WAIT": (("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"), _SWITCH),
    "TORCH_HCCL_ASYNC_ERROR_HANDLING": (
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"),
        (*_SWITCH, "2", "3"),
    ),
    "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": (("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",), None),
}
# Of NCCL's four ways to handle an error, 1 and 3 end the process.
_AS_A_SWITCH = {"0": "0", "1": "1", "2": "0", "3": "1"}
_ALLOCATOR_SOURCES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ALLOCATOR_TARGET = "PYTORCH_NPU_ALLOC_CONF"


def _copying(target: str, sources: tuple[str, ...], accepted: tuple[str, ...] | None) -> derived.Rule:
    older_name = target.removeprefix("TORCH_")

    def update() -> None:
        source = next((name for name in sources if os.environ.get(name, "").strip()), None)
        if source is None or derived.chosen_by_user(older_name):
            derived.offer(target, None)
        elif accepted is None or os.environ[source].strip() in accepted:
            derived.offer(target, os.environ[source].strip())
        else:
            derived.offer(target, None)
            why = f"{source}={os.environ[source]} is not carried over: {target} takes {' or '.join(accepted)}."
            routes.fallback("changed", source, why)

    return derived.Rule(sources, target, update)


# Compat: torch < 2.11.
def _under_its_older_name(name: str) -> derived.Rule:
    """Up to 2.10.0, torch_npu reads the two TORCH_HCCL_ variables only without TORCH_, and only as 0 or 1."""
    # https://github.com/Ascend/pytorch/blob/v7.2.0-pytorch2.7.1/torch_npu/csrc/core/npu/register/OptionsManager.cpp#L205
    older_name = name.removeprefix("TORCH_")

    def update() -> None:
        value = _AS_A_SWITCH.get(os.environ.get(name, "").strip())
        if value and older_name == "HCCL_BLOCKING_WAIT":  # Later releases warn if this one is set.
            from npu_compat.processes import allocator

            value = None if allocator.library_knows(name) else value
        derived.offer(older_name, value)

    return derived.Rule((name,), older_name, update)


def _update_allocator() -> None:
    if not any(source in os.environ for source in _ALLOCATOR_SOURCES):
        derived.offer(_ALLOCATOR_TARGET, None)
        return
    from npu_compat.processes import allocator

    derived.offer(_ALLOCATOR_TARGET, allocator.carry_over())


def _restore_allocator_sources() -> None:
    for source in _ALLOCATOR_SOURCES:
        if source in os.environ:
            os.putenv(source, os.environ[source])


def carry_over(edits: Edits) -> None:
    edits.on_undo(_restore_allocator_sources)
    rules = [_copying(target, *row) for target, row in COPIED.items()]
    rules += [_under_its_older_name(target) for target in COPIED if target.startswith("TORCH_HCCL_")]
    derived.follow(edits, [*rules, derived.Rule(_ALLOCATOR_SOURCES, _ALLOCATOR_TARGET, _update_allocator)])


def tensorflow_is_wanted() -> bool:
    forced = os.environ.get("FORCE_TF_AVAILABLE", "").upper() in ("1", "ON", "YES", "TRUE")
    return forced or sys.modules.get("tensorflow") is not None


def keep_tensorflow_out(edits: Edits) -> None:
    if derived.chosen_by_user("USE_TF"):
        raise Skip("USE_TF is set")
    if tensorflow_is_wanted():
        derived.offer("USE_TF", None)
        raise Skip("TensorFlow was asked for")
    derived.offer_until_undone(edits, "USE_TF", "0")
