"""Gathers the facts: from files directly, and from anything that could crash or hang through a probe."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from npu_compat.core.hardware import EMULATED_VARIABLE
from npu_compat.core.import_watch import is_installed
from npu_compat.diagnosis import isolation
from npu_compat.diagnosis.isolation import Message
from npu_compat.processes import visible_devices
from npu_compat.standins import precedence
from npu_compat.standins.table import STAND_INS

NEED_TORCH = ("torchvision", "transformers", "accelerate", "deepspeed", "torchcodec")
LIBRARIES = tuple(dict.fromkeys([*NEED_TORCH, "av", *(name for name, row in STAND_INS.items() if row.video)]))
_CANN_VERSION_FILES = {
    "*-linux/ascend_toolkit_install.info": r"^version=(\S+)",
    "ascend_toolkit_install.info": r"^version=(\S+)",
    "version.cfg": r"^(?:toolkit|runtime)_running_version=\[[^:\]]*:([^\]]+)\]",
    "runtime/version.info": r"^Version=(\S+)",
}
MOST_CARDS = 64  # Stands for the count while it is unknown.
_LINGER_SECONDS = 5


@dataclass
class Machine:
    environment: Mapping[str, str]
    probes: dict[str, Message] = field(default_factory=dict)
    device_files: frozenset[str] = frozenset()
    has_pci_card: bool = False
    in_container: bool = False
    driver_version: str | None = None
    cann_home: str | None = None
    cann_version: str | None = None
    set_env: str | None = None
    interfaces: tuple[str, ...] = ()
    shared_memory_bytes: int | None = None
    # For each installed package that has a stand-in, whether the layer uses the installed one.
    kernel_packages: dict[str, bool] = field(default_factory=dict)

    def probe(self, name: str) -> Message:
        return self.probes.get(name, {})

    def version(self, name: str) -> str | None:
        return self.probe(name).get("version") or self.probe(name).get("listed_version")

    @property
    def numbered_device_files(self) -> list[str]:
        return sorted(name for name in self.device_files if re.fullmatch(r"davinci\d+", name))

    @property
    def card_count(self) -> int:
        """Before any visible-device list."""
        driver = self.probe("driver")
        counts = (driver.get("count"), len(self.numbered_device_files), self.probe("torch_npu").get("count"))
        return next(filter(None, counts), 0)

    @property
    def is_emulated(self) -> bool:
        """A driver that counts cards without a device file for any is no real one, whoever started it."""
        has_no_files = self.probe("driver").get("count") and not self.numbered_device_files
        return bool(self.environment.get(EMULATED_VARIABLE) or has_no_files)

    @property
    def has_card(self) -> bool:
        return bool(self.card_count or self.has_pci_card or self.driver_version)


def _first_match(pattern: str, *files: Path) -> str | None:
    for file in files:
        with contextlib.suppress(OSError):
            if match := re.search(pattern, file.read_text(encoding="utf-8-sig", errors="replace"), re.MULTILINE):
                return match[1].strip("\"'")
    return None


def _cann_homes(root: Path, environment: Mapping[str, str]) -> list[Path]:
    """The one in use if there is one, else each place where an installer puts it."""
    for variable in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"):
        if os.path.isdir(environment.get(variable, "")):
            return [Path(environment[variable])]
    user = Path(environment.get("HOME", root)) / "Ascend"
    recorded = _first_match(
        r"^Install_Path=(\S+)", root / "etc/Ascend/ascend_cann_install.info", user / "ascend_cann_install.info"
    )
    prefixes = [*([Path(recorded)] if recorded else []), root / "usr/local/Ascend", user]
    homes = (prefix / inner for prefix in prefixes for inner in ("cann", "ascend-toolkit/latest", "latest"))
    return list(filter(os.path.isdir, homes))


def _cann_version(home: Path) -> str | None:
    versions = (_first_match(pattern, *sorted(home.glob(files))) for files, pattern in _CANN_VERSION_FILES.items())
    return next(filter(None, versions), None)


def _has_pci_card(root: Path) -> bool:
    """Huawei's vendor id, with the class "processing accelerator"."""
    devices = map(Path, glob.glob(f"{glob.escape(str(root))}/sys/bus/pci/devices/*"))
    return any(_first_match("(0x19e5)", path / "vendor") and _first_match("(0x12)", path / "class") for path in devices)


def read_files(environment: Mapping[str, str], root: Path = Path("/")) -> Machine:
    machine = Machine(environment, has_pci_card=_has_pci_card(root))
    machine.driver_version = _first_match(r"^Version=(\S+)", root / "usr/local/Ascend/driver/version.info")
    marks = (".dockerenv", "run/.containerenv")
    machine.in_container = "KUBERNETES_SERVICE_HOST" in environment or any(
        os.path.exists(root / mark) for mark in marks
    )
    if homes := _cann_homes(root, environment):
        machine.cann_home, machine.cann_version = str(homes[0]), _cann_version(homes[0])
        scripts = (folder / "set_env.sh" for folder in (homes[0], homes[0].parent))
        machine.set_env = next(map(str, filter(os.path.isfile, scripts)), None)
    with contextlib.suppress(OSError):
        machine.device_files = frozenset(os.listdir(root / "dev"))
    with contextlib.suppress(OSError):
        machine.interfaces = tuple(name for _, name in socket.if_nameindex())
    with contextlib.suppress(OSError):
        size = os.statvfs(root / "dev/shm")
        machine.shared_memory_bytes = size.f_blocks * size.f_frsize or None  # 0 is a tmpfs with no limit.
    return machine


def _run_probes(depths: Mapping[str, str], environment: Mapping[str, str], seconds: float) -> dict[str, Message]:
    """All at once. One that does not finish gets "trouble", in words, and its "output"."""
    facts: dict[str, Message] = {name: {} for name in depths}
    running: dict[str, isolation.Child] = {}
    deadline = time.monotonic() + seconds
    try:
        for name, depth in depths.items():
            running[name] = isolation.Child("npu_compat.diagnosis.doctor.probe", [name, depth], environment)
        while running:
            time.sleep(isolation.POLL_SECONDS)
            for name, child in list(running.items()):
                ending, now = child.ending(), time.monotonic()
                for message in child.new_messages():
                    facts[name].update(message)
                done = facts[name].get("done")
                if ending or now > (child.last_heard + _LINGER_SECONDS if done else deadline):
                    if not done:
                        facts[name].update(trouble=ending or f"gave no answer in {seconds:g} s", output=child.output())
                    running.pop(name).close()
    finally:
        for child in running.values():
            child.close()
    return facts


def _kernel_packages() -> dict[str, bool]:
    """Their source is read, and they are not imported: a CUDA build may import and still not run."""
    specs = {row: PathFinder.find_spec(name) for name, row in STAND_INS.items() if not row.video}
    return {
        row.package: precedence.may_work(row, spec) or any(map(is_installed, row.yields_to))
        for row, spec in specs.items()
        if spec is not None and spec.origin is not None
    }


def examine(environment: Mapping[str, str], seconds: float, import_libraries: bool = True) -> Machine:
    machine = read_files(environment)
    machine.kernel_packages = _kernel_packages()
    # Each package is judged alone: without the layer, and without torch_npu under torch.
    bare = {**environment, "NPU_COMPAT": "0", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "USE_TF": "0"}
    if visible_devices.CUDA in environment:  # The probe starts a card, which has to be one of the user's.
        bare[visible_devices.ASCEND] = visible_devices.selection(environment, MOST_CARDS).as_list()
    machine.probes = _run_probes(dict.fromkeys(("driver", "torch", "torch_npu"), "import"), bare, seconds)
    torch_works = machine.probe("torch").get("imports")
    depths = {
        name: "import" if import_libraries and (torch_works or name not in NEED_TORCH) else "find" for name in LIBRARIES
    }
    machine.probes.update(_run_probes({**depths, "tensorflow": "find"}, bare, seconds))
    return machine
