"""Judges the cards, the driver and CANN."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator

from npu_compat.ascend import releases
from npu_compat.diagnosis.doctor.machine import Machine
from npu_compat.diagnosis.doctor.verdict import Verdict, failure_of, remedy_for

_CONTROL_FILES = ("davinci_manager", "devmm_svm", "hisi_hdc")
_CONTAINER_OPTIONS = (
    "Start the container with --device /dev/davinci0 (one for each card) --device /dev/davinci_manager "
    "--device /dev/devmm_svm --device /dev/hisi_hdc -v /usr/local/Ascend/driver:/usr/local/Ascend/driver."
)
_CHECK_THE_DRIVER = "Check that `npu-smi info` works for this user, who usually has to be in the group HwHiAiUser."


def refused_chip(machine: Machine) -> str | None:
    """The chip's name, if torch_npu said that it does not know it. It prints an underscore as a space."""
    probe = machine.probe("torch_npu")
    match = re.search(
        r"Unsupported soc version: *([\w-]+(?: \d{4})?)", probe.get("error", "") + probe.get("output", "")
    )
    return match[1].replace(" ", "_") if match else None


def _chip_names(machine: Machine) -> list[str]:
    """torch_npu's name is exact. npu-smi calls every A3 chip Ascend910."""
    if exact := machine.probe("torch_npu").get("chip") or refused_chip(machine):
        return [exact] * max(machine.card_count, 1)
    return [card["name"] for card in machine.probe("driver").get("cards", ())] or ["Ascend NPU"] * machine.card_count


def _upgrade_for(first_cann: str | None) -> str:
    if first_cann and (first := releases.releases_for(first_cann)):
        return (
            f"Upgrade torch_npu, with the torch and CANN that match it. The first releases that know this chip are "
            f"{', '.join(first.values())} (CANN {first_cann})."
        )
    return "Upgrade to the newest torch_npu, with the torch and CANN that match it."


def cards(machine: Machine) -> Iterator[Verdict]:
    if not machine.card_count:
        remedy = None if machine.has_card else "To rehearse without one, use `npu-compat run --emulate`."
        yield Verdict("cards", "problem", "no Ascend card was found", remedy or "Mend the driver and the device files.")
        return
    names = _chip_names(machine)
    family, first_cann = releases.chip_facts(names[0]) or (None, None)
    detail = ", ".join(f"{count} x {name}" for name, count in Counter(names).items()) + (
        f" ({family})" if family else ""
    )
    detail += ", emulated" if machine.is_emulated else ""
    version = machine.version("torch_npu")
    made_for = releases.cann_for(version or "")
    too_old_on_paper = made_for and first_cann and releases.is_older(made_for, than=first_cann)
    if refused_chip(machine) or (too_old_on_paper and not machine.probe("torch_npu").get("started")):
        yield Verdict(
            "cards", "problem", f"{detail}: the chip is newer than torch_npu {version}", _upgrade_for(first_cann)
        )
    elif family is None:
        yield Verdict("cards", "unknown", f"{detail}: not in npu_compat's table of chips")
    elif family in releases.FAMILIES_WITH_FUSED_ATTENTION:
        yield Verdict("cards", "ok", detail)
    else:
        remedy = "Use float16 and sdpa or eager attention, or move to A2 cards (910B1 to 910B4) or later."
        yield Verdict("cards", "warning", f"{detail}: it has no bf16 and no fused training attention", remedy)
    for card in machine.probe("driver").get("cards", ()):
        if card["health"] not in (None, "OK"):
            remedy = "`npu-smi info -t health -i ID` gives the reason."
            yield Verdict(f"card {card['index']}", "warning", f"npu-smi gives its health as {card['health']}", remedy)


def driver(machine: Machine) -> Iterator[Verdict]:
    probe = machine.probe("driver")
    version = machine.driver_version or "version unknown"
    if failure := failure_of(probe):
        yield Verdict("driver", "problem", f"{version}: {failure}", remedy_for(probe, _CHECK_THE_DRIVER))
    elif probe.get("count") or machine.probe("torch_npu").get("count"):
        yield Verdict("driver", "ok", "emulated" if machine.is_emulated else version)
    elif not machine.has_card:
        yield Verdict("driver", "absent", "not installed")
    elif machine.driver_version:
        remedy = f"Put /usr/local/Ascend/driver/lib64/driver on LD_LIBRARY_PATH. {_CHECK_THE_DRIVER}"
        yield Verdict("driver", "problem", f"{version}, but it reports no card", remedy)
    else:
        remedy = _CONTAINER_OPTIONS if machine.in_container else "Install the Ascend driver and firmware."
        yield Verdict("driver", "problem", "there is a card, but no driver in /usr/local/Ascend/driver", remedy)


def device_files(machine: Machine) -> Iterator[Verdict]:
    if machine.probe("torch_npu").get("started") or machine.probe("driver").get("count"):
        return
    missing = [f"/dev/{name}" for name in _CONTROL_FILES if name not in machine.device_files]
    has_some = machine.numbered_device_files or len(missing) < len(_CONTROL_FILES)
    if not machine.numbered_device_files:
        missing.insert(0, "/dev/davinciN")
    # An image with CANN was built for cards, even where nothing of the host shows through.
    if missing and (has_some or machine.has_card or (machine.in_container and machine.cann_home)):
        remedy = (
            _CONTAINER_OPTIONS
            if machine.in_container
            else f"The driver makes them. In a container: {_CONTAINER_OPTIONS}"
        )
        yield Verdict("device files", "problem", f"missing: {', '.join(missing)}", remedy)


def cann_version(machine: Machine) -> str | None:
    return machine.cann_version or machine.probe("torch_npu").get("cann")


def cann(machine: Machine) -> Iterator[Verdict]:
    environment = machine.environment
    detail = cann_version(machine) or "version unknown"
    source = f"`source {machine.set_env or '/usr/local/Ascend/ascend-toolkit/set_env.sh'}` before Python starts."
    unset = [name for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH") if not environment.get(name)]
    gone = [name for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH") if not os.path.isdir(environment.get(name) or "/")]
    load_error = machine.probe("driver").get("cann_error")
    if machine.cann_home is None and (load_error or unset) and not gone:
        if machine.has_card or machine.probe("torch_npu").get("installed"):
            remedy = f"Install the CANN toolkit and the kernels for the chip if they are absent, and run {source}"
            yield Verdict("CANN", "problem", "not installed, or its set_env.sh is not sourced", remedy)
        else:
            yield Verdict("CANN", "absent", "not installed")
    elif unset or gone:
        fault = f"{unset[0]} is not set" if unset else f"{gone[0]}={environment[gone[0]]} does not exist"
        yield Verdict("CANN", "problem", f"{detail}: set_env.sh is not sourced ({fault})", f"Run {source}")
    elif load_error and "libascend_hal" not in load_error:  # That one is the driver's.
        yield Verdict("CANN", "problem", f"{detail}: it does not load ({load_error})", f"Run {source}")
    else:
        where = ", emulated" if machine.is_emulated else f" in {machine.cann_home}"
        yield Verdict("CANN", "ok", detail + where)
