"""Whether a project needs Triton to be importable.

CUDA's torch brings Triton, so many projects import it and never declare it. But a project that tests for Triton takes
its kernels when it finds it, and those cannot run here. So only the project's source can decide.
"""

from __future__ import annotations

import importlib.metadata
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from npu_compat.core.packages import NATIVE_BY_DEFAULT
from npu_compat.diagnosis.scan import incompatibilities, repository

_MENTION = re.compile(rb"\btriton\b")


def is_needed(sources: Iterable[Path], installed: Iterable[str] = ()) -> bool | None:
    """True if a job stops without Triton, False if each import of it is optional, and None if there is no import."""
    answers = {
        _in_wheel(source, _in_folder) if zipfile.is_zipfile(source) else _in_folder(source) for source in sources
    }
    answers.update(map(_in_installed, installed))
    return True if True in answers else False if False in answers else None


def stops_an_import(wheels: Iterable[Path]) -> bool:
    """Whether a dependency cannot even be imported without Triton. Its other modules may never be used."""
    return any(_in_wheel(wheel, _at_import) for wheel in wheels if zipfile.is_zipfile(wheel))


def _in_wheel(wheel: Path, judge: Callable[[Path], bool | None]) -> bool | None:
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        # The libraries that know Ascend cope without Triton, and are too large to scan.
        names = [name for name in archive.namelist() if name.partition("/")[0] not in NATIVE_BY_DEFAULT]
        sources = [name for name in names if name.endswith(".py")]
        if not any(_MENTION.search(archive.read(name)) for name in sources):
            return None
        archive.extractall(folder, sources)
        return judge(Path(folder))


def _at_import(site: Path) -> bool:
    (site / "pyproject.toml").touch()  # It marks the top of the project for the scan.
    names = [file.stem for file in site.glob("*.py")] + [file.parent.name for file in site.glob("*/__init__.py")]
    script = site / "import-each.py"
    script.write_text("".join(f"import {name}\n" for name in names if name.isidentifier() and "test" not in name))
    findings = repository.scan(script).findings
    return any(each.what == incompatibilities.TRITON.name and not each.guarded for each in findings)


def _in_installed(name: str) -> bool | None:
    package = next(iter(importlib.metadata.distributions(name=name)), None)
    if package is None:
        return None
    site = Path(str(package.locate_file("")))
    own = (file for file in package.files or () if file.parts[0] not in ("..", *NATIVE_BY_DEFAULT))
    return _in_files(site, [site / file for file in own if file.suffix == ".py" and (site / file).is_file()])


def _in_folder(folder: Path) -> bool | None:
    return _in_files(folder, repository.python_files(folder) if folder.is_dir() else [])


def _in_files(folder: Path, files: list[Path]) -> bool | None:
    if not any(_MENTION.search(file.read_bytes()) for file in files):
        return None
    findings = repository.scan_files(folder, files).findings
    imports = [each for each in findings if each.what == incompatibilities.TRITON.name and each.file != "setup.py"]
    return not all(each.guarded for each in imports) if imports else None
