"""Judges the environment variables and shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from npu_compat.ascend import limits
from npu_compat.diagnosis.doctor.machine import MOST_CARDS, Machine
from npu_compat.diagnosis.doctor.verdict import Verdict
from npu_compat.processes import derived, visible_devices

_SELECT = "Select cards with ASCEND_RT_VISIBLE_DEVICES, or with CUDA_VISIBLE_DEVICES under npu_compat."
_DO_NOTHING = {
    "NPU_VISIBLE_DEVICES": _SELECT,
    "NPU_RT_VISIBLE_DEVICES": _SELECT,
    "ASCEND_RT_VISIBLE_DEVICE": _SELECT,
    "NPU_LAUNCH_BLOCKING": "Use ASCEND_LAUNCH_BLOCKING.",
    "NCCL_BUFFSIZE": "HCCL reads HCCL_BUFFSIZE, which is in megabytes and not in bytes.",
}
_RANGES = {
    "HCCL_CONNECT_TIMEOUT": (limits.HCCL_CONNECT_TIMEOUTS, "Give whole seconds, from {} to {}."),
    "HCCL_BUFFSIZE": (range(1, 65536 + 1), "Give megabytes (the default is 200), not bytes as for NCCL."),
}
_ENOUGH_SHARED_MEMORY = 1 << 30


def visible_cards(machine: Machine) -> Iterator[Verdict]:
    environment, count = machine.environment, machine.card_count or MOST_CARDS
    by_ascend = derived.chosen_by_user(visible_devices.ASCEND, environment)
    variable = visible_devices.ASCEND if by_ascend else visible_devices.CUDA
    if variable not in environment:
        return
    value = environment[variable]
    # The layer would sort an unordered Ascend list, but other programs fail on one, so it is parsed as CANN does.
    chosen = (visible_devices.parse_ascend if by_ascend else visible_devices.parse_cuda)(value, count)
    notice = chosen.notice or visible_devices.selection(environment, count).notice
    remedy = f"Give card numbers in ascending order with commas, such as {variable}=0,1; or unset it."
    if not chosen.ids:
        yield Verdict(variable, "problem", chosen.error or f"{variable}={value} hides every card", remedy)
    elif notice:
        yield Verdict(variable, "warning", notice, remedy if chosen.notice else "Unset one of the two.")
    else:
        yield Verdict(variable, "ok", f"{value}: {len(chosen.ids)} in use")


def _matching_interfaces(value: str, interfaces: tuple[str, ...]) -> list[str]:
    """Names are prefixes, or whole names after "="; "^" before either excludes them."""
    excludes, names = value.startswith("^"), value.removeprefix("^")
    whole, listed = names.startswith("="), tuple(filter(None, names.removeprefix("=").split(",")))
    return [name for name in interfaces if (name in listed if whole else name.startswith(listed)) != excludes]


def interface(machine: Machine) -> Iterator[Verdict]:
    environment = machine.environment
    variable = "HCCL_SOCKET_IFNAME" if environment.get("HCCL_SOCKET_IFNAME") else "NCCL_SOCKET_IFNAME"
    if not (value := environment.get(variable)):
        return
    if environment.get("HCCL_IF_IP"):
        yield Verdict(variable, "ok", f"{value} is not used, because HCCL_IF_IP is set")
    elif not machine.interfaces:
        yield Verdict(variable, "unknown", f"{value}; this machine's interfaces could not be listed")
    elif matching := _matching_interfaces(value, machine.interfaces):
        yield Verdict(variable, "ok", f"{value} matches {', '.join(matching)}")
    else:
        remedy = f"Unset it, or name one of: {', '.join(machine.interfaces)}."
        yield Verdict(variable, "problem", f"{value} matches no network interface", remedy)


def variables(machine: Machine) -> Iterator[Verdict]:
    environment = machine.environment
    for variable, remedy in _DO_NOTHING.items():
        if variable in environment:
            yield Verdict(variable, "warning", "it does nothing on Ascend", f"Unset it. {remedy}")
    if "ASCEND_VISIBLE_DEVICES" in environment and not machine.in_container:
        yield Verdict("ASCEND_VISIBLE_DEVICES", "warning", "it does nothing outside a container runtime", _SELECT)
    for variable, (accepted, remedy) in _RANGES.items():
        value = environment.get(variable)
        if value and not (value.isdecimal() and int(value) in accepted):
            yield Verdict(variable, "problem", f"{value} is out of range", remedy.format(accepted[0], accepted[-1]))
    allocator = environment.get("PYTORCH_NPU_ALLOC_CONF", "").replace(" ", "")
    for key in limits.NOT_WITH_EXPANDABLE_SEGMENTS:
        if key in allocator and "expandable_segments:True" in allocator:
            detail = f"torch_npu refuses {key} beside expandable_segments:True"
            yield Verdict("PYTORCH_NPU_ALLOC_CONF", "problem", detail, "Remove one of the two.")


def shared_memory(machine: Machine) -> Iterator[Verdict]:
    size = machine.shared_memory_bytes
    if size is not None and size < _ENOUGH_SHARED_MEMORY:
        remedy = "Start the container with --shm-size=16g or --ipc=host, or use num_workers=0."
        yield Verdict("/dev/shm", "warning", f"{size >> 20} MiB is small: DataLoader workers die when it fills", remedy)
    elif size is not None:
        yield Verdict("/dev/shm", "ok", f"{size / 2**30:.0f} GiB")
