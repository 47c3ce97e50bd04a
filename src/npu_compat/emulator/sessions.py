"""The environment, and the shared folder, of a set of processes on emulated cards."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from npu_compat.core.hardware import DEFAULT_EMULATED_CARDS, EMULATED_VARIABLE
from npu_compat.emulator import build, cache, stack
from npu_compat.emulator.errors import EmulatorError
from npu_compat.emulator.guest import packages

MOST_CARDS = 16

_FOLDER_VARIABLE = "NPU_COMPAT_EMULATED_FOLDER"
_FOLDER_PREFIX = "npu-compat-emulated-"
_STARTUP = Path(__file__).absolute().with_name("startup")
_SECONDS_TO_TAKE_LOCK = 60
# The CPU's matmul keeps code for each shape that it has met, so changing lengths would look like a leak.
_SMALL_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}


@contextlib.contextmanager
def session(
    cards: int = DEFAULT_EMULATED_CARDS, environment: Mapping[str, str] | None = None
) -> Iterator[dict[str, str]]:
    """Yield `environment` (by default this process's) as changed for processes that are to see emulated cards.

    The layer stays off in them until they import it. Raises EmulatorError if something is missing.
    """
    if not 1 <= cards <= MOST_CARDS:
        raise EmulatorError(f"the emulator has 1 to {MOST_CARDS} cards, not {cards}")
    given = dict(os.environ if environment is None else environment)
    stack.check(given)
    home = build.cann_home(given)
    with _shared_folder(given.get("TMPDIR")) as folder:
        yield {
            **_SMALL_KERNEL_CACHES,
            **given,
            EMULATED_VARIABLE: str(cards),
            _FOLDER_VARIABLE: str(folder),
            packages.CACHE_VARIABLE: str(cache.folder(given)),
            "ASCEND_HOME_PATH": str(home),
            "ASCEND_OPP_PATH": str(home / "opp"),
            "TASK_QUEUE_ENABLE": "0",  # torch_npu's queue would run copies after the host kernels that need them.
            "LD_LIBRARY_PATH": _first_in(given.get("LD_LIBRARY_PATH"), home / "lib64"),
            "PYTHONPATH": _first_in(given.get("PYTHONPATH"), _STARTUP),
        }


def tally(environment: Mapping[str, str]) -> dict[str, dict[str, int]]:
    """What all processes of an open session have launched so far: counts by kind, then by name."""
    counts: dict[str, dict[str, int]] = {"attention": {}, "collective": {}}
    for counter in sorted(Path(environment[_FOLDER_VARIABLE], "tally").glob("*:*")):
        kind, _, name = counter.name.partition(":")
        counts[kind][name] = int.from_bytes(counter.read_bytes(), sys.byteorder)
    return counts


def _first_in(search_path: str | None, folder: Path) -> str:
    others = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join([str(folder), *(entry for entry in others if entry != str(folder))])


@contextlib.contextmanager
def _shared_folder(parent: str | None) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=parent if parent and os.path.isdir(parent) else None))
    try:
        with open(folder / "owner", "w") as owner:
            fcntl.flock(owner, fcntl.LOCK_EX)
            (folder / "tally").mkdir()
            _remove_abandoned(folder.parent)
            yield folder.absolute()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """A session that got SIGKILL could not remove its folder."""
    for marker in parent.glob(f"{_FOLDER_PREFIX}*/owner"):
        with contextlib.suppress(OSError):
            facts = marker.lstat()
            if facts.st_uid == os.getuid() and time.time() - facts.st_mtime > _SECONDS_TO_TAKE_LOCK:
                with open(marker) as owner:
                    fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(marker.parent)
