"""Decides what becomes of each requirement. It runs in pip's process, and uses pip's copy of ``packaging``."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable
from typing import NamedTuple

from pip._vendor.packaging.requirements import Requirement
from pip._vendor.packaging.utils import canonicalize_name
from pip._vendor.packaging.version import Version

from npu_compat.diagnosis.scan import incompatibilities
from npu_compat.diagnosis.scan.scripts import TORCHVISION_MINOR_OFFSET
from npu_compat.standins.table import StandIn

NEVER_CHANGED = ("torch", "torch-npu")
_BUILT_FOR_ONE_TORCH = ("torchvision", "torchaudio")
_OLDEST_PYAV = 14
_LAST_TORCHAUDIO = (2, 11)  # Its installation page says that it works with every later torch.
_ARM_WHEELS_NEED_CUDA = (2, 11)  # Before this torch, the aarch64 wheels with no local version were CPU builds.


class Offer(NamedTuple):
    """A file that the user's indexes have for this Python."""

    version: str
    filename: str


class Decision(NamedTuple):
    replacement: str | None  # What pip gets in the requirement's place.
    reason: str | None  # None if the requirement is met all the same.
    is_missing: bool = False  # The package could work here, and the project does not get it.


def _installed(name: str) -> Version | None:
    try:
        return Version(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return None


def _dependencies_of(name: str) -> list[Requirement]:
    requirements = map(Requirement, importlib.metadata.requires(name) or ())
    return [each for each in requirements if each.marker is None or each.marker.evaluate({"extra": ""})]


def _admits(requirement: Requirement, version: Version) -> bool:
    """A CPU build meets "==2.7.1+cpu" whether or not its version says so."""
    candidates = (version, Version(f"{version.public}+{version.local or 'cpu'}"))
    return not requirement.url and any(requirement.specifier.contains(each, prereleases=True) for each in candidates)


def _is_huaweis(requirement: Requirement, parent: str | None) -> bool:
    """Huawei publishes its own apex, and its triton-ascend may depend on triton."""
    origin = f"{parent} {requirement.specifier} {(requirement.url or '').rpartition('/')[2]}"
    return canonicalize_name(requirement.name) in ("apex", "triton") and "ascend" in origin


def is_triton(requirement: Requirement, parent: str | None = None) -> bool:
    is_named = incompatibilities.of_package(requirement.name) is incompatibilities.TRITON
    return is_named and not _is_huaweis(requirement, parent)


def _stand_in_for(name: str) -> StandIn | None:
    """A package whose own Ascend kernels can run here is left to pip."""
    row = incompatibilities.stand_in_for(name)
    return None if row and row.is_triton and _installed("triton-ascend") else row


def _cuda_only_reason(name: str) -> str | None:
    if found := incompatibilities.of_package(name):
        return (
            None
            if found.installs or found is incompatibilities.SUPPLIED
            else f"It needs an NVIDIA card. {found.alternative}"
        )
    return (
        "It needs an NVIDIA card."
        if name.startswith(("nvidia-", "jax-cuda")) or name in ("cuda-toolkit", "cuda-bindings")
        else None
    )


def _release_for(name: str, torch: Version) -> str:
    major, minor, patch = (*torch.release, 0, 0)[:3]
    if name == "torchvision":
        return f"0.{minor + TORCHVISION_MINOR_OFFSET}.{patch}"
    return f"{major}.{minor}.{patch}" if (major, minor) < _LAST_TORCHAUDIO else "2.11.*"


class Policy:
    def __init__(self, offers: Callable[[str], list[Offer]]) -> None:
        self._offers = offers
        self.named_by_user: set[str] = set()
        self._kept = {name: version for name in NEVER_CHANGED if (version := _installed(name))}
        self._torch = self._kept.get("torch")
        needs = [(name, each) for name in self._kept for each in _dependencies_of(name)]
        self.is_cuda_torch = any(each.name.startswith(("nvidia-", "cuda-")) for _, each in needs)
        # torch's own dependencies, such as sympy==1.13.1, with the package that has each.
        self._needs = {
            canonicalize_name(each.name): (owner, each.specifier)
            for owner, each in needs
            if each.specifier and not self.is_handled(each, owner)
        }

    def constraints(self) -> list[str]:
        """These hold torch in place even if a requirement gets past `decide`."""
        pins = [f"{name}==={version}" for name, version in self._kept.items()]
        return pins + [f"{name}{specifier}" for name, (_, specifier) in self._needs.items()]

    def is_handled(self, requirement: Requirement, parent: str | None) -> bool:
        """Whether pip never sees this requirement as it is written."""
        name = canonicalize_name(requirement.name)
        is_ours = name in (*NEVER_CHANGED, *_BUILT_FOR_ONE_TORCH) or _stand_in_for(name) is not None
        is_changed = is_ours or is_triton(requirement) or _cuda_only_reason(name) is not None
        return is_changed and not _is_huaweis(requirement, parent)

    def needs_newer_torch(self, requirement: Requirement) -> bool:
        if self._torch is None or canonicalize_name(requirement.name) != "torch" or _admits(requirement, self._torch):
            return False
        lowest = (each.version for each in requirement.specifier if each.operator in (">=", ">", "==", "~="))
        return any(Version(version.removesuffix(".*")).release > self._torch.release for version in lowest)

    def decide(self, requirement: Requirement, parent: str | None = None) -> Decision | None:
        """None leaves the requirement to pip. `parent` is the package that has it, or None for the user's own."""
        name = canonicalize_name(requirement.name)
        if _is_huaweis(requirement, parent):
            return None
        if name in NEVER_CHANGED:
            return self._keep(name, requirement)
        if name in _BUILT_FOR_ONE_TORCH:
            return self._match_torch(name, requirement)
        if row := _stand_in_for(name):
            return self._supply(row)
        if is_triton(requirement) and _installed("triton-ascend"):
            return Decision(None, "triton-ascend takes its place.")
        if cpu_build := incompatibilities.cpu_build_of(name):
            return self._take_cpu_build(cpu_build, requirement)
        if reason := _cuda_only_reason(name):
            return Decision(None, reason)
        if name in self._needs:
            owner, needed = self._needs[name]
            pins = [each.version for each in requirement.specifier if each.operator == "==" and "*" not in each.version]
            if pins and not needed.contains(pins[0], prereleases=True):
                return Decision(f"{name}{needed}", f"{owner} {self._kept[owner]} needs {name}{needed}, which is used.")
        return None

    def decide_constraint(self, constraint: Requirement) -> Decision | None:
        """A constraint installs nothing, so it is set aside only if it excludes a version that torch needs."""
        name = canonicalize_name(constraint.name)
        if name in _BUILT_FOR_ONE_TORCH and self._torch:
            wanted = _release_for(name, self._torch)
            if not _admits(constraint, Version(wanted.removesuffix(".*"))):
                return Decision(None, f"{name} {wanted} goes with torch {self._torch}.")
        elif name in self._needs and (decision := self.decide(constraint)):
            return decision._replace(replacement=None)
        return None

    def _keep(self, name: str, requirement: Requirement) -> Decision:
        if name not in self._kept:
            reason = f"{name} is NOT installed. It must match CANN: `npu-compat doctor` names the version."
            return Decision(None, reason, is_missing=True)
        if _admits(requirement, self._kept[name]):
            return Decision(None, None)
        risk = " This asks for a newer one, so some code may fail." if self.needs_newer_torch(requirement) else ""
        return Decision(None, f"The installed {name} {self._kept[name]} stays, as it must match CANN.{risk}")

    def _supply(self, row: StandIn) -> Decision:
        if not row.video or _installed("av"):
            return Decision(None, "npu_compat supplies it.")
        if self._offers("av"):
            return Decision("av", "npu_compat supplies it through PyAV (av), which is installed in its place.")
        reason = "npu_compat supplies it through PyAV (av), which is NOT installed: no index has it."
        return Decision(None, reason, is_missing=True)

    def with_final_pyav(self, name: str, chosen: str | None) -> Decision | None:
        """Corrects the decision on a video library once pip has chosen, since any package may hold PyAV back."""
        row = _stand_in_for(canonicalize_name(name))
        pyav = Version(chosen) if chosen else _installed("av")
        if row is None or not row.video or pyav is None or pyav.major >= _OLDEST_PYAV or _installed(name):
            return None
        reason = (
            f"{name} is NOT installed. npu_compat supplies it only through PyAV (av) {_OLDEST_PYAV} or later, and av "
            f'{pyav} is used. Remove any pin on av, and add "av>={_OLDEST_PYAV}".'
        )
        return Decision(None, reason, is_missing=True)

    def _nearest(self, name: str, requirement: Requirement | None) -> str | None:
        """The package at the version that the requirement asks for, or at any other if the indexes lack that."""
        offered = [offer.version for offer in self._offers(name)]
        if requirement is not None and any(requirement.specifier.filter(offered)):
            return f"{name}{requirement.specifier}"
        return name if offered else None

    def _take_cpu_build(self, name: str, requirement: Requirement) -> Decision:
        if name == "onnxruntime" and _installed("onnxruntime-cann"):
            return Decision(None, "It needs an NVIDIA card. The installed onnxruntime-cann stays in its place.")
        wanted = None if name in self.named_by_user else requirement  # The two builds may be pinned differently.
        if replacement := self._nearest(name, wanted) or (name if _installed(name) else None):
            return Decision(replacement, f"It needs an NVIDIA card. Its CPU build, {replacement}, is used.")
        reason = f"It needs an NVIDIA card, and its CPU build, {name}, is NOT installed: no index has it."
        return Decision(None, reason, is_missing=True)

    def decide_triton(self, declared: Requirement | None, is_needed: bool | None, has_ascends: bool) -> Decision:
        """`is_needed` is what the project's source says, or None if that does not import Triton."""
        if has_ascends or _installed("triton-ascend"):
            return Decision(None, "triton-ascend takes its place.")
        if _installed("triton"):
            return Decision(None, "It is installed already, and stays.")
        if is_needed is False:
            return Decision(None, "The project runs without it. With it, the project may launch kernels for CUDA.")
        if replacement := self._nearest("triton", declared):
            reason = "It is installed so that it can be imported. Only triton-ascend can run its kernels here."
            return Decision(replacement, reason)
        return Decision(None, "triton is NOT installed: no index has it for this machine.", is_missing=bool(is_needed))

    def _match_torch(self, name: str, requirement: Requirement) -> Decision | None:
        torch = self._torch
        if torch is None:
            return Decision(
                None, f"{name} is NOT installed, because there is no torch to match it to.", is_missing=True
            )
        wanted = _release_for(name, torch)
        release = Requirement(f"{name}=={wanted}").specifier
        if requirement.url and f"-{wanted.removesuffix('*')}" in requirement.url and "+cu" not in requirement.url:
            return None  # The user names the very file, which may be a build of their own.

        def using(version: Version, replacement: str | None) -> Decision:
            reason = f"{name} {version} is used, as it matches torch {torch}."
            return Decision(replacement, None if _admits(requirement, version) else reason)

        if installed := _installed(name):
            own = [each for each in _dependencies_of(name) if each.name == "torch"]
            if release.contains(installed, prereleases=True) or (own and _admits(own[0], torch)):
                return using(installed, None)
        offers = [offer for offer in self._offers(name) if release.contains(offer.version)]
        if usable := [Version(offer.version) for offer in offers if self._loads_beside(torch, offer)]:
            return using(max(usable), f"{name}==={max(usable)}")
        found = "only its CUDA build, which cannot load beside this torch" if offers else "no such file for this Python"
        return Decision(
            None,
            f"{name} {wanted} goes with torch {torch}, and is NOT installed: your indexes have {found}. "
            "Add the index of PyTorch's CPU builds with --extra-index-url.",
            is_missing=True,
        )

    def _loads_beside(self, torch: Version, offer: Offer) -> bool:
        """A wheel with no local version is the default build, which on most Linux platforms links to CUDA."""
        if local := Version(offer.version).local:
            return local == (torch.local if self.is_cuda_torch else "cpu")
        is_cuda_build = "linux" in offer.filename and (
            "x86_64" in offer.filename or torch.release[:2] >= _ARM_WHEELS_NEED_CUDA
        )
        return self.is_cuda_torch or not is_cuda_build
