"""Runs ``pip install`` in this process, and applies the policy to each requirement before pip resolves it.

pip has no option that overrides a package's dependencies, so two of its internal methods are wrapped: the one that
lists a package's dependencies, and the one that resolves. pip still reads the files, resolves and installs. It changes
nothing until it has resolved, so a pip whose internals differ fails before it can do harm.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

from pip._internal.cli.main import main as pip_main
from pip._internal.exceptions import InstallationError
from pip._internal.metadata import select_backend
from pip._internal.req.constructors import install_req_from_line
from pip._internal.resolution.resolvelib.resolver import Resolver
from pip._vendor.packaging.requirements import Requirement
from pip._vendor.packaging.utils import canonicalize_name

from npu_compat.diagnosis.scan.scripts import package_at
from npu_compat.install import triton
from npu_compat.install.pip_process import RESULT_FILE, SetAside
from npu_compat.install.policy import NEVER_CHANGED, Decision, Offer, Policy, is_triton

_Release = tuple[str, str, frozenset[str]]  # A package's name, its version, and the extras that are asked of it.


class _NoOlderRelease(Exception):
    """A package asks for a newer torch, and pip found no release of it that accepts the installed one."""


def _raise_no_older_release(*arguments: object) -> NoReturn:
    raise _NoOlderRelease


class _Hooks:
    def __init__(self, project_folders: list[Path]) -> None:
        self._project_folders = project_folders
        self._triton_requests: dict[tuple[str, str], Requirement] = {}  # By the package that asks, and its version.
        self.policy = Policy(self._offers)
        self._triton_line: Any = None
        self._resolver: Any = None
        self._from_user: list[SetAside] = []
        self._from_packages: dict[_Release, dict[SetAside, None]] = defaultdict(dict)
        self._chosen: list[_Release] | None = None
        self._prefers_older_releases = True

    @property
    def set_aside(self) -> list[SetAside]:
        """After a successful resolution, the releases and extras that pip looked at and dropped are left out."""
        releases = list(self._from_packages)
        if self._chosen is not None:
            releases = [r for chosen in self._chosen for r in releases if r[:2] == chosen[:2] and r[2] <= chosen[2]]
        entries = [*self._from_user, *(entry for release in releases for entry in self._from_packages[release])]
        return list(dict.fromkeys(map(self._with_final_pyav, entries)))

    def _with_final_pyav(self, entry: SetAside) -> SetAside:
        pyav = next((version for name, version, _ in self._chosen or () if name == "av"), None)
        decision = self.policy.with_final_pyav(re.split(r"[^\w.-]", entry.requirement)[0], pyav)
        return entry if decision is None else _listed(entry.requirement, entry.source, decision)

    def attach(self) -> None:
        distribution: Any = select_backend().Distribution
        dependencies, resolve = distribution.iter_dependencies, Resolver.resolve
        distribution.iter_dependencies = lambda each, extras=(): self._dependencies(dependencies, each, extras)
        Resolver.resolve = lambda *arguments, **options: self._resolve(resolve, *arguments, **options)  # type: ignore[method-assign]

    def _offers(self, name: str) -> list[Offer]:
        found = self._resolver.factory.preparer.finder.find_all_candidates(name)
        return [Offer(str(each.version), each.link.filename) for each in found]

    def _dependencies(self, listed: Any, package: Any, extras: Iterable[str]) -> Iterator[Any]:
        name, version = package.canonical_name, str(package.version)
        for requirement in listed(package, extras):
            if self._chosen is not None:
                # pip now checks the whole environment, and would report what we left out as a conflict.
                if not self.policy.is_handled(requirement, name):
                    yield requirement
            elif self._prefers_older_releases and self.policy.needs_newer_torch(requirement):
                # The requirement conflicts with our constraint on torch, so pip tries this package's older releases.
                self._resolver.factory.get_installation_error = _raise_no_older_release
                yield requirement
            elif is_triton(requirement, name):
                self._triton_requests[name, version] = requirement
            elif (decision := self.policy.decide(requirement, name)) is None:
                yield requirement
            else:
                if decision.reason:
                    entry = _listed(_without_marker(requirement), f"{name} {version}", decision)
                    self._from_packages[name, version, frozenset(extras)][entry] = None
                if decision.replacement:
                    yield Requirement(decision.replacement)

    def _user_requirements(self, lines: Iterable[Any]) -> Iterator[Any]:
        for line in lines:
            requirement = _requirement_of(line) if line.match_markers() else None
            if requirement is not None and is_triton(requirement) and not line.constraint and line.comes_from:
                self._triton_requests["", ""], self._triton_line = requirement, line
                continue
            decide = self.policy.decide_constraint if line.constraint else self.policy.decide
            if requirement is None or (decision := decide(requirement)) is None:
                yield line
                continue
            text = line.link.show_url if line.link else _without_marker(line.req)
            if decision.reason or not decision.replacement:
                self._from_user.append(_listed(text, _source_of(line), decision))
            if decision.replacement:
                yield install_req_from_line(decision.replacement, line.comes_from, user_supplied=True)

    def _resolve(self, resolve: Any, resolver: Any, lines: Iterable[Any], **options: Any) -> Any:
        self._resolver = resolver
        lines = list(lines)
        self.policy.named_by_user = {
            canonicalize_name(line.name) for line in lines if line.name and line.match_markers()
        }
        kept = list(self._user_requirements(lines))
        try:
            resolved = resolve(resolver, kept, **options)
        except _NoOlderRelease:
            del resolver.factory.get_installation_error
            self._prefers_older_releases = False
            resolved = resolve(resolver, kept, **options)
        if line := self._triton_for(resolved, has_hashes=any(line.has_hash_options for line in kept)):
            resolved = resolve(resolver, [*kept, line], **options)
        for name, each in resolved.requirements.items():
            version = str(resolver._result.mapping[name].version) if name in resolver._result.mapping else ""
            if re.search(r"\+.*cu\d", version) and not self.policy.is_cuda_torch:
                reason = "It is installed, but it is a CUDA build: its compiled parts will not load. Take a CPU build."
                self._from_user.append(SetAside(f"{name}=={version}", _source_of(each), reason))
        # A folder or a repository reveals its package's name only now.
        if changed := [name for name in resolved.requirements if name in NEVER_CHANGED]:
            raise InstallationError(f"This would replace {changed[0]}, which npu-compat install never does.")
        self._chosen = [
            (each.project_name, str(each.version), frozenset(getattr(each, "extras", ())))
            for each in resolver._result.mapping.values()
        ]
        return resolved

    def _triton_for(self, resolved: Any, has_hashes: bool) -> Any:
        """The line that adds Triton, if the project should have it. That is known only once its files are here."""
        chosen = {each.project_name: str(each.version) for each in self._resolver._result.mapping.values()}
        asked = self._triton_requests.items()
        requests = {name: each for (name, version), each in asked if chosen.get(name, "") == version}
        if self._resolver.ignore_dependencies:  # A newer pip lists a package's dependencies even then.
            requests = {name: each for name, each in requests.items() if not name}
        if "triton" in chosen or (self._resolver.ignore_dependencies and not requests):
            return None
        packages = [each for name, each in resolved.requirements.items() if each.user_supplied or name in requests]
        installed = [name for name in requests if name and name not in resolved.requirements]
        is_needed = triton.is_needed([*self._project_folders, *self._files_of(packages)], installed)
        dependencies = [each for each in resolved.requirements.values() if each not in packages]
        if not is_needed and triton.stops_an_import(self._files_of(dependencies)):
            is_needed = True
        if not (requests or is_needed):
            return None
        parent, declared = next(iter(requests.items()), (None, None))
        decision = self.policy.decide_triton(declared, is_needed, has_ascends="triton-ascend" in chosen)
        source = _source_of(self._triton_line) if parent == "" else parent or "the project's imports"
        self._from_user.append(_listed(_without_marker(declared or "triton"), source, decision))
        if decision.replacement and has_hashes:  # pip would refuse a line that has no hash.
            if self._triton_line is None:
                reason = "triton is NOT installed, because it has no hash here. Run `pip install --no-deps triton`."
                self._from_user[-1] = self._from_user[-1]._replace(reason=reason, is_missing=bool(is_needed))
            return self._triton_line
        return decision.replacement and install_req_from_line(decision.replacement, user_supplied=True)

    def _files_of(self, packages: list[Any]) -> list[Path]:
        """A newer pip resolves with a wheel's metadata alone, and fetches the wheel later."""
        self._resolver.factory.preparer.prepare_linked_requirements_more(packages)
        for each in packages:
            each.prepared, each.needs_more_preparation = True, False
        return [Path(place) for each in packages if (place := each.source_dir or each.local_file_path)]


def _listed(requirement: str, source: str, decision: Decision) -> SetAside:
    return SetAside(requirement, source, decision.reason or "It is installed already, and stays.", decision.is_missing)


def _source_of(line: Any) -> str:
    source = getattr(line.comes_from, "name", None) or line.comes_from or "the command line"
    return str(source).removeprefix("-r ").removeprefix("-c ")


def _requirement_of(line: Any) -> Requirement | None:
    """A line that gives only an address is judged by the name at its end."""
    if line.link is None:
        return line.req
    name = line.name or package_at(line.link.url)
    try:
        requirement = Requirement(name)
    except ValueError:
        return None
    requirement.url = unquote(line.link.url)
    return requirement


def _without_marker(requirement: Any) -> str:
    return str(requirement).partition(";")[0].strip()


def _options_in(arguments: list[str]) -> argparse.Namespace:
    """The two options of pip's that we read too. pip reports what is wrong with them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-r", "--requirement", action="append", default=[], nargs="?", const="")
    parser.add_argument("--extra-index-url", action="append", default=[], nargs="?", const="")
    return parser.parse_known_args(arguments)[0]


def main() -> None:
    folder, *arguments = sys.argv[1:]
    options = _options_in(arguments)
    homes = [Path(file).absolute().parent for file in options.requirement if Path(file).is_file()]
    hooks = _Hooks(list({home.parent if home.name == "requirements" else home for home in homes}))
    hooks.attach()
    constraints = Path(folder, "installed-torch.txt")
    constraints.write_text("\n".join(hooks.policy.constraints()))
    if options.requirement and any(options.extra_index_url):
        # An --index-url in a file discards the indexes of the command line, so a last file names them again.
        indexes = Path(folder, "extra-indexes.txt")
        indexes.write_text("".join(f"--extra-index-url {shlex.quote(url)}\n" for url in options.extra_index_url if url))
        arguments += ["--requirement", str(indexes)]
    try:
        sys.exit(pip_main(["install", "--no-color", "--constraint", str(constraints), *arguments]))
    finally:
        Path(folder, RESULT_FILE).write_text(json.dumps(hooks.set_aside))
