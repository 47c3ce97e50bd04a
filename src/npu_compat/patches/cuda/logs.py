"""Keeps a job's log useful: warnings and memory snapshots name the user's line, and secrets stay out."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from npu_compat.core import callers
from npu_compat.core.edits import Edits

# The folders, and the one file, whose functions stand between the user's code and torch.
_WRAPPERS = (*callers.our_folders("patches", "fusion", "torch_internals"), Edits.wrap_with.__code__.co_filename)
# torch_npu gives these warnings in a healthy job, and no change to the job avoids them.
# Each is the start of the text, with the package that it must be attributed to, if that matters.
_UNACTIONABLE = {
    "Cannot create tensor with intern?al format while allow_intern[ae]l_format=False": "",  # From torch.*_like.
    "HCCL doesn't support gather at the moment": "torch_npu",  # collectives.py counts this as a fallback instead.
    "TypedStorage is deprecated": "torch_npu",  # From copy.deepcopy.
}


def hide_environment_values(edits: Edits) -> None:
    """torch_npu replaces os.getenv by a function that logs each value at level INFO."""

    # https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/utils/patch_getenv.py#L35
    def is_harmless(record: logging.LogRecord) -> bool:
        return record.module != "patch_getenv"

    logger = logging.getLogger("torch_npu.env")
    logger.addFilter(is_harmless)
    edits.on_undo(lambda: logger.removeFilter(is_harmless))


def drop_unactionable_warnings(edits: Edits) -> None:
    import torch

    def warning_first(original: Any, group: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        # This check, the first step of DDP, prints the warning about internal formats from C++, past the filters.
        # torch_npu gives that warning once in a process, so it is used up here, where a filter sees it.
        for parameter in parameters[:1]:
            torch.empty_like(torch.empty(0, device=parameter.device))
        return original(group, parameters, *args, **kwargs)

    def remove_filter(added: Any) -> None:
        with contextlib.suppress(ValueError):  # The program may have reset the filters.
            warnings.filters.remove(added)  # type: ignore[attr-defined]

    for text, package in _UNACTIONABLE.items():
        warnings.filterwarnings("ignore", text, UserWarning, package)
        edits.on_undo(functools.partial(remove_filter, warnings.filters[0]))
    # A later simplefilter("always") goes in front of those filters.
    edits.wrap(warnings, "_showwarnmsg", lambda show: lambda shown: None if _is_unactionable(shown) else show(shown))
    edits.wrap_with(torch.distributed, "_verify_params_across_processes", warning_first)


def _is_unactionable(shown: warnings.WarningMessage) -> bool:
    return any(re.match(text, str(shown.message)) and home in shown.filename for text, home in _UNACTIONABLE.items())


def name_the_users_line(edits: Edits) -> None:
    import torch_npu

    edits.wrap(warnings, "_showwarnmsg", _blaming_the_caller)
    edits.wrap_with(torch_npu._C, "_npu_memorySnapshot", _without_our_frames)


def _blaming_the_caller(show: Callable[[Any], None]) -> Callable[[Any], None]:
    """torch attributes a warning to whoever called it, which is now one of our wrappers. This issues it again."""

    def show_warning(shown: warnings.WarningMessage) -> None:
        frame: FrameType | None = sys._getframe(1) if shown.filename.startswith(_WRAPPERS) else None
        while frame and (frame.f_code.co_filename, frame.f_lineno) != (shown.filename, shown.lineno):
            frame = frame.f_back
        if frame:
            # Python would otherwise hide the same warning from every other line that calls this wrapper.
            frame.f_globals.get("__warningregistry__", {}).clear()
        while frame and frame.f_code.co_filename.startswith(_WRAPPERS):
            frame = frame.f_back
        if frame is None:
            return show(shown)
        module, registry = frame.f_globals.get("__name__"), frame.f_globals.setdefault("__warningregistry__", {})
        place = frame.f_code.co_filename, frame.f_lineno
        return warnings.warn_explicit(shown.message, shown.category, *place, module or "<string>", registry)

    return show_warning


def _without_our_frames(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    taken = original(*args, **kwargs)
    blocks = [block for segment in taken["segments"] for block in segment["blocks"]]
    events = [event for trace in taken["device_traces"] for event in trace]
    for entry in (*taken["segments"], *blocks, *events):
        if "frames" in entry:
            entry["frames"] = [frame for frame in entry["frames"] if not frame["filename"].startswith(_WRAPPERS)]
    return taken
