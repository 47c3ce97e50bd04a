"""All the doctor's rules, in the order of its report."""

from __future__ import annotations

from npu_compat.diagnosis.doctor import hardware_rules, package_rules, setting_rules
from npu_compat.diagnosis.doctor.machine import Machine
from npu_compat.diagnosis.doctor.verdict import Verdict

_RULES = (
    hardware_rules.cards,
    hardware_rules.driver,
    hardware_rules.device_files,
    hardware_rules.cann,
    package_rules.python,
    package_rules.torch,
    package_rules.torch_npu,
    package_rules.versions,
    package_rules.libraries,
    package_rules.kernel_packages,
    package_rules.tensorflow,
    setting_rules.visible_cards,
    setting_rules.interface,
    setting_rules.variables,
    setting_rules.shared_memory,
)


def judge(machine: Machine) -> list[Verdict]:
    return [verdict for rule in _RULES for verdict in rule(machine)]
