"""Decides which of the things that a scan found will stop a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from npu_compat.diagnosis.scan.facts import Hit, ModuleFacts
from npu_compat.diagnosis.scan.project import Project, is_aside, is_test
from npu_compat.diagnosis.scan.reach import Reach

# With these reasons, the scan has not shown that a job is safe. It has only failed to show that the job gets there.
UNSURE = ("behind a condition", "not reached", "only in an example or tool")


class Sighting(NamedTuple):
    path: Path
    file: str  # The path as it is shown.
    cell: int | None
    text: str
    hit: Hit


class Judge:
    def __init__(
        self, project: Project, modules: dict[Path, ModuleFacts], scripts: Sequence[Path], given: Mapping[str, str]
    ) -> None:
        """`scripts` are the files that the user starts. Without any, the project's own entry points are taken."""
        self._project, self._modules = project, modules
        self._sets_aside = not scripts
        main = {file: facts for file, facts in modules.items() if not self._why_aside(file)}
        if modules and not main:  # A folder of tests or examples that is named for scanning is the job.
            self._sets_aside, main = False, modules
        self._is_library = not any(facts.is_script for facts in modules.values())
        if scripts:
            self._reach = Reach(modules, [each for each in scripts if each in modules], False, given)
        else:
            self._reach = Reach(self._with_imports(main), self._entry_points(main), self._is_library, given)

    def _why_aside(self, path: Path) -> str | None:
        file = path.relative_to(self._project.root).as_posix() if self._sets_aside else ""
        facts = self._modules.get(path)
        if is_test(file, facts.scopes) if facts else is_test(file):
            return "only in a test"
        return "only in an example or tool" if is_aside(file) else None

    def _imported_by(self, modules: dict[Path, ModuleFacts]) -> set[Path]:
        return {
            imported
            for file, facts in modules.items()
            for imported in facts.imported_files()
            if imported in self._modules and not (imported.stem == "__init__" and file.is_relative_to(imported.parent))
        }

    def _with_imports(self, main: dict[Path, ModuleFacts]) -> dict[Path, ModuleFacts]:
        """A test or an example counts only if the main code imports it, since it may call a kernel directly."""
        modules = dict(main)
        while more := self._imported_by(modules) - modules.keys():
            modules.update({file: self._modules[file] for file in more})
        return modules

    def _entry_points(self, main: dict[Path, ModuleFacts]) -> list[Path]:
        """The files that nothing imports. Inside a package they are plug-ins, unless the project has no script."""
        imported = self._imported_by(main)

        def is_inside_a_package(file: Path) -> bool:
            folders = file.parents[1:] if file.stem == "__init__" else file.parents
            return any(self._project.is_package(each) for each in folders if each.is_relative_to(self._project.root))

        scripts = [file for file, facts in main.items() if facts.is_script]
        # A module that a package imports may have a main block too, for its own test.
        in_library = self._imported_by({file: facts for file, facts in main.items() if not facts.is_script})
        started = [file for file in scripts if not (file in in_library and is_inside_a_package(file))] or scripts
        unimported = (file for file in main if file not in imported)
        for _, file, function in self._project.commands():
            if file in main:
                started.append(file)
                main[file].registered.add(function)
        return [*started, *(file for file in unimported if self._is_library or not is_inside_a_package(file))]

    def _why_optional(self, sighting: Sighting) -> str | None:
        hit, aside = sighting.hit, self._why_aside(sighting.path)
        if hit.guarded:
            return "guarded"
        if hit.is_use and sighting.path in self._modules:
            why = self._reach.why_optional(sighting.path, hit)
            return (aside or why) if why == "not reached" else why
        if hit.guard.is_choice and not aside:
            return "behind a condition"
        return aside or ("harmless to install" if hit.incompatibility.installs and not hit.is_use else None)

    def reasons(self, sightings: Sequence[Sighting]) -> list[str | None]:
        """For each sighting, why a job runs in spite of it, or None for a blocker."""
        reasons = list(map(self._why_optional, sightings))
        uses = [
            (each.hit.incompatibility, why) for each, why in zip(sightings, reasons, strict=True) if each.hit.is_use
        ]
        optional = {used for used, _ in uses} - {used for used, why in uses if why is None}
        return [
            why or ("each use is guarded" if each.hit.incompatibility in optional else None)
            for each, why in zip(sightings, reasons, strict=True)
        ]
