"""One probe, in a process of its own. Each fact is sent as soon as it is known, since the next step may crash."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator

from npu_compat.core import hardware
from npu_compat.diagnosis import isolation
from npu_compat.diagnosis.isolation import Message
from npu_compat.processes import cards
from npu_compat.standins.table import STAND_INS

# The package alone loads no native library.
_MODULE_THAT_LOADS = {name: row.loads_in for name, row in STAND_INS.items()}


def _driver() -> Iterator[Message]:
    yield {"count": hardware.driver_card_count()}
    try:
        ctypes.CDLL("libascendcl.so")
    except OSError as error:
        yield {"cann_error": str(error)}
    yield {"cards": [card._asdict() for card in cards.list_cards()]}


def _presence(name: str) -> Iterator[Message]:
    spec = importlib.util.find_spec(name)
    # A bare folder of that name, such as one that pip left behind, imports as an empty package.
    yield {"installed": spec is not None and spec.origin is not None}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found = importlib.metadata.distribution(name)
        # A copy that shadows the installed one has another version.
        if spec is not None and str(spec.origin).startswith(str(found.locate_file(""))):
            yield {"version": found.version}
        else:
            yield {"listed_version": found.version}


def _import(name: str) -> Iterator[Message]:
    module = importlib.import_module(name)
    if version := getattr(module, "__version__", None):
        yield {"version": str(version)}
    if name in _MODULE_THAT_LOADS:
        importlib.import_module(_MODULE_THAT_LOADS[name])
    yield {"imports": True}


def _torch() -> Iterator[Message]:
    import torch

    version = getattr(torch, "version", None)
    builds = {"CUDA": getattr(version, "cuda", None), "ROCm": getattr(version, "hip", None)}
    yield {"built_for": next((f"{name} {number}" for name, number in builds.items() if number), None)}


def _torch_npu() -> Iterator[Message]:
    import torch_npu

    yield {"count": (count := torch_npu.npu.device_count())}
    if count:
        torch_npu.npu.init()
        yield {"chip": torch_npu.npu.get_device_name(0), "started": True}
    with contextlib.suppress(Exception):  # Only newer releases have it.
        yield {"cann": torch_npu.utils.get_cann_version() or None}


_FURTHER: dict[str, Callable[[], Iterator[Message]]] = {"torch": _torch, "torch_npu": _torch_npu}


def _facts(name: str, depth: str) -> Iterator[Message]:
    if name == "driver":
        yield from _driver()
        return
    presence = list(_presence(name))
    yield from presence
    if depth == "import" and presence[0]["installed"]:
        yield from _import(name)
        yield from _FURTHER[name]() if name in _FURTHER else ()


def main() -> None:
    send, (name, depth) = isolation.connect_to_parent()
    try:
        for fact in _facts(name, depth):
            send(fact)
    except BaseException as error:  # Some packages call sys.exit() as they are imported.
        send({"error": isolation.described(error)})
    send({"done": True})
