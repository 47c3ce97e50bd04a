"""Python runs this at start-up wherever this folder is on PYTHONPATH, in any environment and any Python 3."""

import os
import sys


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    ours = [index for index, entry in enumerate(sys.path) if os.path.abspath(entry) == folder]
    # Only later entries can hold the file that this one hides. An earlier one may be what is running us.
    later = [entry for entry in sys.path[ours[0] :] if os.path.abspath(entry) != folder] if ours else []
    if sys.version_info >= (3, 10):  # noqa: UP036
        _load("npu_compat_hook", [folder])
    if ours:
        sys.path[ours[0] :] = later
    _load("sitecustomize", later)


def _load(name: str, folders: "list[str]") -> None:
    # importlib.util would cost each process several milliseconds. These frozen modules are always loaded.
    spec = sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, folders)
    if spec is not None and spec.origin is not None:
        module = sys.modules[name] = sys.modules["_frozen_importlib"].module_from_spec(spec)
        spec.loader.exec_module(module)


_start()
