"""Errors that npu_compat's own emulator and stand-ins raise."""

import re

from npu_compat.core.extras import INSTALL_VIDEO
from npu_compat.diagnosis.errors.known.entry import ECHO, HARMLESS, KnownError
from npu_compat.diagnosis.errors.own_messages import stand_in_message

_MESSAGE = r"(?:Error|Exception): ([^\r\n]{1,1500}?)\.?\s*$"
# An error that only passes through our code, such as a lost rank, has no raise statement in its last frame.
_RAISED_THERE = r"[\r\n][^\r\n]*\braise\b"
_MESSAGE_OR_TYPE = r"(?:Error|Exception): ([^\r\n]{1,1500}?)\.?\s*$|(\w+Error):?\s*$"
_CHANGE_THE_CALL = "Change the argument or drop the option that the message names."


def _message_or_type(ending: str) -> list[str]:
    found = re.search(_MESSAGE_OR_TYPE, ending)
    return [found[1] or found[2]] if found else []


ERRORS = (
    KnownError(
        "not-supplied",
        "The code uses {}, which npu_compat's stand-in for that CUDA package does not have.",
        "Switch off the option that needs it, or write that step in plain PyTorch. `npu-compat scan` finds each use.",
        (" is not supplied by npu_compat",),
        unless=HARMLESS,
        replaces="stand-in-refused",
        detail=r"((?:\w+ of type )?[\w.]+) is not supplied",
    ),
    KnownError(
        "stand-in-refused",
        "npu_compat's stand-in for a CUDA package refused a call: {}.",
        f"{_CHANGE_THE_CALL} The frame above the stand-in's is the caller.",
        (
            "npu_compat/standins/",
            "npu_compat/kernels/",
            "npu_compat/attention/checks.py",
            "npu_compat's ",
            "Error: npu_compat does not support ",
        ),
        only_if=rf"(?s){_RAISED_THERE}.*(?:{_MESSAGE_OR_TYPE})|"
        rf"(?=(?:Error|Exception): .*npu_compat(?:'s| does) ){_MESSAGE}",
        unless=HARMLESS,
        reads_traceback=True,
        vagueness=ECHO,
        detail=_message_or_type,
    ),
    KnownError(
        "stand-in-message",
        "npu_compat's stand-in for a CUDA package may have refused a call, since it has this message: {}.",
        f"{_CHANGE_THE_CALL} The whole traceback would show the caller.",
        ("Error: ",),
        unless=f'File "|{HARMLESS}',
        reads_traceback=True,
        vagueness=ECHO + 1,
        detail=stand_in_message,
        needs_detail=True,
    ),
    KnownError(
        "video-needs-pyav",
        "{} is absent or does not load, and npu_compat does not stand in for it here. PyAV may be missing or too old.",
        f"Import npu_compat first, and install PyAV: {INSTALL_VIDEO}",
        ("npu_compat can replace it", "No module named 'decord'", "No module named 'torchcodec'"),
        unless=HARMLESS,
        replaces="media-library",
        detail="(decord|torchcodec)",
        no_detail="A video library",
    ),
    KnownError(
        "nvidia-smi-refused",
        "npu_compat's stand-in for nvidia-smi did not answer: {}.",
        "If the script needs that answer, take it from `npu-smi info` or `npu-compat devices`.",
        ("nvidia-smi (npu_compat's stand-in",),
        kind="warning",
        detail=r"NPUs\): (.{1,200}?)\.(?: |$)",
        no_detail="the line says why",
    ),
    KnownError(
        "not-emulated",
        "npu_compat's emulator does not have this part of CANN. That says nothing about a real card.",
        "Run this step on a card, or leave it out of the emulated run. Another CANN would not help.",
        (" is not emulated", " is emulated only "),
        unless=HARMLESS,
        replaces="feature-not-supported graph-engine operator-refused operator-argument operator-not-in-cann "
        "function-not-in-cann emulator-refused",
    ),
    KnownError(
        "fused-operator-refused",
        "A fused operator of torch_npu does not take these arguments: {}.",
        "Change the call to fit that operator's manual. If npu_compat made the call, please report it.",
        ("RuntimeError: npu_",),
        only_if=r"RuntimeError: npu_(?!compat)\w+: (?!NPU function error)",
        replaces="emulator-refused",
        detail=_MESSAGE,
    ),
    KnownError(
        "emulator-refused",
        "The emulated card refused a call: {}.",
        "Change the argument that the message names. The emulator follows CANN's rules, so a card would refuse it too.",
        ("npu_compat/emulator/guest/", "Emulated CANN: "),
        only_if=f"(?s)Emulated CANN: |{_RAISED_THERE}.*{_MESSAGE}",
        reads_traceback=True,
        vagueness=ECHO,
        detail=r"(?:Emulated CANN|Error): ([^\r\n]{1,300}?)\.?\s*$",
        no_detail="the line says why",
    ),
)
