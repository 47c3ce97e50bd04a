"""Starts pip in a child process, with the hooks of pip_hooks.py, and collects what they set aside."""

from __future__ import annotations

import codecs
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from npu_compat.core.versions import release_of

# As with `python -m pip`, the current folder is left off the path, where a project's files could hide a module.
_START = "import sys; sys.path[:] = filter(None, sys.path); from npu_compat.install import pip_hooks; pip_hooks.main()"
_OLDEST_PIP = (22, 3)
RESULT_FILE = "set-aside.json"


class NoPip(Exception):
    """This Python has no usable pip, and the message says how to get it."""


class SetAside(NamedTuple):
    requirement: str
    source: str  # A file and line, the package that has this dependency, or the command line.
    reason: str
    is_missing: bool = False  # The package could work here, and the project does not get it.


def _relay(pipe: Any, stream: TextIO) -> None:
    """Passes pip's output through our own streams, which escape control codes. A prompt has no line end to wait for."""
    for text in codecs.iterdecode(iter(pipe.read1, b""), "utf-8", "replace"):
        try:
            print(text, end="", file=stream, flush=True)
        except BrokenPipeError:  # A reader such as `head` must not stop pip halfway through an installation.
            continue


def _require_pip() -> None:
    if importlib.util.find_spec("pip") is None:
        raise NoPip(f"this Python has no pip. Run `{sys.executable} -m ensurepip`, or `uv pip install pip`.")
    version = importlib.import_module("pip").__version__
    if release_of(version) < _OLDEST_PIP:
        raise NoPip(f"pip {version} is too old. Run `{sys.executable} -m pip install --upgrade pip`, then try again.")


def install(arguments: Sequence[str]) -> tuple[int, list[SetAside]]:
    """Runs ``pip install`` with these arguments, and returns its exit status."""
    _require_pip()
    # With the layer on, a package's setup.py would find "CUDA" and try to compile for it.
    environment = {**os.environ, "NPU_COMPAT": "0", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryDirectory(prefix="npu-compat-install-") as folder:
        command = [sys.executable, "-c", _START, folder, *arguments]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as pip:
            errors = threading.Thread(target=_relay, args=(pip.stderr, sys.stderr))
            errors.start()
            try:
                _relay(pip.stdout, sys.stdout)
            except KeyboardInterrupt:  # Ctrl-C reached pip too, which needs its pipes open while it rolls back.
                _relay(pip.stdout, sys.stdout)
                raise
            finally:
                errors.join()
        result = Path(folder, RESULT_FILE)
        entries = json.loads(result.read_text()) if result.exists() else []
    return pip.returncode if pip.returncode >= 0 else 128 - pip.returncode, [SetAside(*entry) for entry in entries]
