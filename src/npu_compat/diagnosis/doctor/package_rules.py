"""Judges Python, torch, torch_npu and the libraries around them."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Iterator

from npu_compat.ascend import releases
from npu_compat.core.extras import INSTALL_VIDEO
from npu_compat.core.hardware import EMULATED_VARIABLE
from npu_compat.core.versions import refusal_of_torch
from npu_compat.diagnosis.doctor import hardware_rules, setting_rules
from npu_compat.diagnosis.doctor.machine import LIBRARIES, NEED_TORCH, Machine
from npu_compat.diagnosis.doctor.verdict import Verdict, failure_of, remedy_for
from npu_compat.standins.table import STAND_INS

_LIBRARY_REMEDIES = {
    "torchvision": "Install the CPU build of the torchvision that goes with this torch.",
    **{
        name: f"`pip uninstall {name}`, and `{INSTALL_VIDEO}`: npu_compat then supplies it through PyAV."
        for name, row in STAND_INS.items()
        if row.video
    },
}


def python(machine: Machine) -> Iterator[Verdict]:
    yield Verdict("Python", "ok", f"{platform.python_version()} on {platform.machine()}, {sys.executable}")


def _shown(machine: Machine, name: str) -> str:
    return machine.version(name) or "version unknown"


def _other_accelerator(machine: Machine) -> str | None:
    """What torch is built for, if not the CPU. The version tells even where the import fails."""
    tag = re.search(r"\+(cu|rocm|xpu)", machine.version("torch") or "")
    by_tag = {"cu": "CUDA", "rocm": "ROCm", "xpu": "XPU"}[tag[1]] if tag else None
    return machine.probe("torch").get("built_for") or by_tag


def torch(machine: Machine) -> Iterator[Verdict]:
    probe = machine.probe("torch")
    wanted = releases.base_version(machine.version("torch_npu") or machine.version("torch") or "")
    install = f"Install the CPU build of torch{f' ({wanted}+cpu)' if wanted else ''}: torch_npu adds the NPU to it."
    failure = failure_of(probe)
    if probe.get("installed") is False:
        yield Verdict("torch", "problem", "not installed", install)
    elif refusal := refusal_of_torch(machine.version("torch")):
        yield Verdict("torch", "problem", refusal.rstrip("."), "Install a newer torch, torch_npu and CANN together.")
    elif built_for := _other_accelerator(machine):
        detail = f"{_shown(machine, 'torch')} is a {built_for} build, which torch_npu refuses"
        yield Verdict("torch", "problem", detail + (f"; {failure}" if failure else ""), install)
    elif failure:
        detail = f"{_shown(machine, 'torch')} does not import: {failure}"
        yield Verdict("torch", "problem", detail, remedy_for(probe, install))
    else:
        yield Verdict("torch", "ok", _shown(machine, "torch"))


def _install_torch_npu(machine: Machine) -> str:
    version = machine.version("torch") or ""
    release = releases.release_for(version, hardware_rules.cann_version(machine)) or releases.base_version(version)
    return f"`pip install torch_npu=={release or '<the version of torch>'}`"


def _list_hides_every_card(machine: Machine) -> bool:
    return any(verdict.status == "problem" for verdict in setting_rules.visible_cards(machine))


def torch_npu(machine: Machine) -> Iterator[Verdict]:
    probe, shown = machine.probe("torch_npu"), _shown(machine, "torch_npu")
    failure = failure_of(probe)
    if probe.get("installed") is False:
        if machine.has_card:
            yield Verdict("torch_npu", "problem", "not installed", f"{_install_torch_npu(machine)}.")
        else:
            yield Verdict("torch_npu", "absent", "not installed")
    elif failure and not machine.probe("torch").get("imports"):
        yield Verdict("torch_npu", "unknown", f"{shown}; it cannot be tried until torch imports")
    elif failure:
        step = "cannot start a card" if probe.get("imports") else "does not import"
        remedy = remedy_for(
            probe, f"Mend the other problems first; then reinstall it with {_install_torch_npu(machine)}."
        )
        yield Verdict("torch_npu", "problem", f"{shown} {step}: {failure}", remedy)
    elif machine.card_count and not probe.get("count") and not _list_hides_every_card(machine):
        remedy = "See in `npu-smi info` whether another container holds the cards."
        yield Verdict("torch_npu", "problem", f"{shown} sees none of the {machine.card_count} cards", remedy)
    else:
        yield Verdict("torch_npu", "ok", shown)


def _cann_version_is_made_up(machine: Machine) -> bool:
    """The emulator gives one version for every torch_npu, unless the user chooses another."""
    is_chosen = machine.cann_version or machine.environment.get("NPU_COMPAT_EMULATED_CANN")
    return bool(machine.environment.get(EMULATED_VARIABLE)) and not is_chosen


def versions(machine: Machine) -> Iterator[Verdict]:
    torch_version, plugin = machine.version("torch"), machine.version("torch_npu")
    if not plugin or not machine.probe("torch_npu").get("installed"):
        return
    bases = releases.base_version(torch_version or ""), releases.base_version(plugin)
    is_paired = None in bases or bases[0] == bases[1]
    if not is_paired:
        detail = f"torch_npu {plugin} does not match torch {torch_version}"
        yield Verdict("versions", "problem", detail, f"Install torch {bases[1]}+cpu, or {_install_torch_npu(machine)}.")
    cann, wanted = hardware_rules.cann_version(machine), releases.cann_for(plugin)
    if wanted is None:
        if is_paired:
            yield Verdict("versions", "unknown", f"torch_npu {plugin} is not in npu_compat's table of CANN versions")
    elif _cann_version_is_made_up(machine):
        yield Verdict("versions", "unknown", f"torch_npu {plugin} is made for CANN {wanted}; the one here is emulated")
    elif cann is None or releases.cann_line(cann) is None:
        yield Verdict("versions", "unknown", f"torch_npu {plugin} is made for CANN {wanted}; the one here is unknown")
    elif releases.is_older(releases.NEWEST_CANN, than=cann):
        yield Verdict("versions", "unknown", f"CANN {cann} is newer than npu_compat's table")
    elif releases.cann_line(cann) != releases.cann_line(wanted):
        other = releases.release_for(plugin, cann)
        remedy = f"Install CANN {wanted}" + (f", or `pip install torch_npu=={other}`." if other else ".")
        # An older CANN lacks operators that torch_npu calls. A newer one often works.
        is_older = releases.is_older(cann, than=wanted)
        detail = f"torch_npu {plugin} does not match CANN {cann}: it is made for {wanted}"
        yield Verdict("versions", "problem" if is_older else "warning", detail, remedy)
    elif is_paired:
        yield Verdict("versions", "ok", "torch, torch_npu and CANN match")


def libraries(machine: Machine) -> Iterator[Verdict]:
    torch_npu_error = machine.probe("torch_npu").get("error")
    for name in LIBRARIES:
        probe, shown = machine.probe(name), _shown(machine, name)
        failure = failure_of(probe)
        if probe.get("installed") is False:
            yield Verdict(name, "absent", "not installed")
        elif name in NEED_TORCH and not machine.probe("torch").get("imports"):
            yield Verdict(name, "unknown", f"{shown}; it cannot be tried until torch imports")
        elif failure and torch_npu_error and failure == failure_of(machine.probe("torch_npu")):
            yield Verdict(name, "unknown", f"{shown}; it cannot be tried until torch_npu works")
        elif failure:
            remedy = _LIBRARY_REMEDIES.get(name) or remedy_for(probe, f"Reinstall {name}, or uninstall it.")
            yield Verdict(name, "warning", f"{shown} cannot load: {failure}", remedy)
        else:
            yield Verdict(name, "ok", shown if probe.get("imports") else f"{shown} (not imported)")


def kernel_packages(machine: Machine) -> Iterator[Verdict]:
    for name, is_used in machine.kernel_packages.items():
        served = "installed, but it cannot run here, so npu_compat's stand-in takes its place"
        yield Verdict(name, "ok", "installed, and left alone" if is_used else served)


def tensorflow(machine: Machine) -> Iterator[Verdict]:
    if not (machine.probe("tensorflow").get("installed") and machine.probe("torch_npu").get("installed")):
        return
    if machine.environment.get("USE_TF") == "0":
        yield Verdict("TensorFlow", "ok", f"{_shown(machine, 'tensorflow')}, kept out of transformers by USE_TF=0")
    else:
        detail = f"{_shown(machine, 'tensorflow')} is beside torch_npu; loading both is reported to crash the process"
        remedy = "`pip uninstall tensorflow`, or `export USE_TF=0`. npu_compat sets that, but only once it is imported."
        yield Verdict("TensorFlow", "warning", detail, remedy)
