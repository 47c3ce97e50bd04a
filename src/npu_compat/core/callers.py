"""Who is told that the card is a CUDA device, and who is told the truth. Every rule about a caller is here."""

import functools
import os
import sys
from types import FrameType
from typing import Any

from npu_compat.core import packages, settings
from npu_compat.core.edits import Edits

# These packages break when told "CUDA", so NPU_COMPAT_NATIVE cannot remove them.
_ALWAYS_NATIVE = frozenset({"torch", "torch_npu", "torchair", "npu_compat", "npu_compat_emulator"})
_NATIVE_BY_DEFAULT = frozenset(packages.NATIVE_BY_DEFAULT)
_BUILD_TOOLS = ("torch.utils.cpp_extension", "setuptools", "ctypes")

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_native = set(_ALWAYS_NATIVE | _NATIVE_BY_DEFAULT)


class _Answers(dict[str | None, bool]):
    def __missing__(self, module: str | None) -> bool:
        answer = self[module] = not isinstance(module, str) or module.partition(".")[0] not in _native
        return answer


# Maps a module's name to whether it is told "CUDA". Hot paths index it directly, to save a call.
IS_APPLICATION = _Answers()


def our_folders(*names: str) -> tuple[str, ...]:
    """The starts of the file names in these folders of the package."""
    return tuple(os.path.join(_OUR_FOLDER, *name.split("/"), "") for name in names)


def configure() -> None:
    """Read NPU_COMPAT_NATIVE: ``name`` adds a package to those told the truth, ``-name`` removes one."""
    entries = settings.names("NPU_COMPAT_NATIVE")
    removed = {entry[1:] for entry in entries if entry.startswith("-")}
    if fixed := sorted(removed & _ALWAYS_NATIVE):
        raise ValueError(f"NPU_COMPAT_NATIVE cannot remove {', '.join(fixed)}: it only works when told the truth")
    added = {entry for entry in entries if not entry.startswith("-")}
    if malformed := sorted(name for name in added | removed if not name.isidentifier()):
        raise ValueError(f"NPU_COMPAT_NATIVE takes top-level import names, not {', '.join(map(repr, malformed))}")
    _native.clear()
    _native.update((_ALWAYS_NATIVE | _NATIVE_BY_DEFAULT | added) - removed)
    IS_APPLICATION.clear()


def tell_cuda(edits: Edits, *modules: str) -> None:
    """Answer these modules as application code, although the rest of their package is told the truth."""
    for module in modules:
        edits.set_item(IS_APPLICATION, module, True)


def sees_cuda() -> bool:
    """Whether the code that called our caller is application code."""
    try:
        return IS_APPLICATION[sys._getframe(2).f_globals.get("__name__")]
    except ValueError:  # Called from C, with no Python frame above.
        return False


def is_cuda_only() -> bool:
    """Whether the code that called our caller is in `packages.CUDA_ONLY`, and so is not told of the NPU."""
    module = str(sys._getframe(2).f_globals.get("__name__"))
    return module.partition(".")[0] in packages.CUDA_ONLY and IS_APPLICATION[module]


def sees_cuda_version() -> bool:
    """Like `sees_cuda`, but false for code that may build or load binaries for the version that it is told."""
    namespace = sys._getframe(2).f_globals
    module = namespace.get("__name__")
    if not IS_APPLICATION[module] or _ships_binaries(str(module).partition(".")[0]):
        return False
    tools = [sys.modules[name] for name in _BUILD_TOOLS if name in sys.modules]
    members = [value for tool in tools for value in list(vars(tool).values()) if _is_defined_in(value, tool.__name__)]
    return {*map(id, tools), *map(id, members)}.isdisjoint(map(id, list(namespace.values())))


def _is_defined_in(value: object, module: str) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module


@functools.cache
def _ships_binaries(package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(file.endswith(".so") for folder in folders for _, _, files in os.walk(folder) for file in files)


def ask_as(namespace: dict[str, Any], expression: str, **names: Any) -> Any:
    """The answer that the module with these globals would get. Dynamo asks so for the code that it traces."""
    return eval(expression, {"__name__": namespace.get("__name__"), **names})


def calling_module() -> str:
    """The name of the innermost module on the stack that is not the layer's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def file_sees_cuda(file: str) -> bool:
    """Whether the code in this source file is application code. TorchScript knows its code only by file."""
    # Asking a lazy module for an attribute would load it.
    modules = [object.__getattribute__(sys.modules[name], "__dict__") for name in _native if sys.modules.get(name)]
    folders = [folder for module in modules for folder in module.get("__path__", ())]
    return not file.startswith(tuple(os.path.join(folder, "") for folder in folders))


def package_outside_torch(frame: FrameType | None) -> str | None:
    """The top-level package of the innermost code, from `frame` outwards, that is not torch's, Python's or ours."""
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _ALWAYS_NATIVE and package not in sys.stdlib_module_names:
            return package
        frame = frame.f_back
    return None


def user_line(start: FrameType | None = None) -> tuple[str, int]:
    """File and line of the innermost frame in the user's code or, if there is none, in a library other than torch."""
    frame = start or sys._getframe(1)
    library = None
    caller = (frame.f_code.co_filename, frame.f_lineno)
    while True:
        module, file = frame.f_globals.get("__name__"), frame.f_code.co_filename
        package = str(module).partition(".")[0]
        # Stand-ins carry other packages' names, so our own code is known by its folder.
        if package not in _ALWAYS_NATIVE and not file.startswith(_OUR_FOLDER):
            if IS_APPLICATION[module] and package not in sys.stdlib_module_names and "-packages/" not in file:
                return file, frame.f_lineno
            library = library or (file, frame.f_lineno)
        if frame.f_back is None:
            waiting = None if start else _frame_waiting_for_backward()
            return user_line(waiting) if waiting else library or caller
        frame = frame.f_back


def _frame_waiting_for_backward() -> FrameType | None:
    """A card's backward pass runs on a thread of torch's, which has none of the user's frames."""
    frames = sys._current_frames().values()
    return next((frame for frame in frames if frame.f_code.co_name == "_engine_run_backward"), None)
