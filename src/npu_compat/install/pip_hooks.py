"""Runs ``pip install`` in this process, and applies the policy to each requirement before pip resolves it.

pip has no option that overrides a package's dependencies, so two of its internal methods are wrapped: the one that
lists a package's dependencies, and the one that resolves. pip still reads the files, resolves and installs. It changes
nothing until it has resolved, so a pip whose internals differ fails before it can do harm.
"""

from __future__ import annotations

import json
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

from npu_compat.diagnosis.scan.scripts import package_at
from npu_compat.install.pip_process import RESULT_FILE, SetAside
from npu_compat.install.policy import NEVER_CHANGED, Offer, Policy

_Release = tuple[str, str, frozenset[str]]  # A package's name, its version, and the extras that are asked of it.


class _NoOlderRelease(Exception):
    """A package asks for a newer torch, and pip found no release of it that accepts the installed one."""


def _raise_no_older_release(*arguments: object) -> NoReturn:
    raise _NoOlderRelease


class _Hooks:
    def __init__(self) -> None:
        self.policy = Policy(self._offers)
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
        return list(dict.fromkeys(entries))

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
            elif (decision := self.policy.decide(requirement, name)) is None:
                yield requirement
            else:
                if decision.reason:
                    entry = SetAside(_without_marker(requirement), f"{name} {version}", decision.reason)
                    self._from_packages[name, version, frozenset(extras)][entry] = None
                if decision.replacement:
                    yield Requirement(decision.replacement)

    def _user_requirements(self, lines: Iterable[Any]) -> Iterator[Any]:
        for line in lines:
            requirement = _requirement_of(line) if line.match_markers() else None
            decide = self.policy.decide_constraint if line.constraint else self.policy.decide
            if requirement is None or (decision := decide(requirement)) is None:
                yield line
                continue
            text = line.link.show_url if line.link else _without_marker(line.req)
            source = str(line.comes_from or "the command line").removeprefix("-r ").removeprefix("-c ")
            if decision.reason or not decision.replacement:
                self._from_user.append(SetAside(text, source, decision.reason or "It is installed already, and stays."))
            if decision.replacement:
                yield install_req_from_line(decision.replacement, line.comes_from, user_supplied=True)

    def _resolve(self, resolve: Any, resolver: Any, lines: Iterable[Any], **options: Any) -> Any:
        self._resolver = resolver
        kept = list(self._user_requirements(lines))
        try:
            resolved = resolve(resolver, kept, **options)
        except _NoOlderRelease:
            del resolver.factory.get_installation_error
            self._prefers_older_releases = False
            resolved = resolve(resolver, kept, **options)
        # A folder or a repository reveals its package's name only now.
        if changed := [name for name in resolved.requirements if name in NEVER_CHANGED]:
            raise InstallationError(f"This would replace {changed[0]}, which npu-compat install never does.")
        self._chosen = [
            (each.project_name, str(each.version), frozenset(getattr(each, "extras", ())))
            for each in resolver._result.mapping.values()
        ]
        return resolved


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


def main() -> None:
    folder, *arguments = sys.argv[1:]
    hooks = _Hooks()
    hooks.attach()
    constraints = Path(folder, "installed-torch.txt")
    constraints.write_text("\n".join(hooks.policy.constraints()))
    try:
        sys.exit(pip_main(["install", "--no-color", "--constraint", str(constraints), *arguments]))
    finally:
        Path(folder, RESULT_FILE).write_text(json.dumps(hooks.set_aside))
