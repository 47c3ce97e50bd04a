"""Python runs this at start-up wherever this folder is on PYTHONPATH, be it any version or environment."""

import os
import sys


def _start():
    # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    ours = [index for index, entry in enumerate(sys.path) if os.path.abspath(entry) == folder]
    # Only later entries can hold the file that this one hides. An earlier one may be what is running us.
    later = [entry for entry in sys.path[ours[0] :] if os.path.abspath(entry) != folder] if ours else []
    if sys.version_info >= (3, 10):  # noqa: UP036
        _load("npu_compat_hook", [folder])
    if ours:
        sys.path[ours[0] :] = later
    _load("sitecustomize", later)


def _load(name, folders):
    # type: (str, list[str]) -> None
    if sys.version_info < (3, 5):  # noqa: UP036
        _this_module = sys.modules.pop(name)  # Python 2 empties a module that nothing refers to.
        try:
            __import__(name)
        except ImportError:
            sys.modules[name] = _this_module
        return
    # importlib.util would cost each process several milliseconds. These two are loaded before any code runs.
    spec = sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, folders)
    if spec is not None and spec.origin is not None:
        module = sys.modules[name] = sys.modules["_frozen_importlib"].module_from_spec(spec)
        spec.loader.exec_module(module)


_start()
