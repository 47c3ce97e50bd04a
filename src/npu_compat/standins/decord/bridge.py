"""Which kind of array the readers return. As in decord, each thread chooses for itself."""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .ndarray import NDArray

_CONVERTERS: dict[str, Callable[[NDArray], Any]] = {
    "native": lambda array: array,
    "torch": NDArray._to_torch,
    "tensorflow": lambda array: importlib.import_module("tensorflow").convert_to_tensor(array.asnumpy()),
}


class _Choice(threading.local):
    name = "native"


_choice = _Choice()


def set_bridge(new_bridge: str) -> None:
    if new_bridge not in _CONVERTERS:
        raise AssertionError(f"{new_bridge!r} is not among the valid bridges: {', '.join(_CONVERTERS)}")
    _choice.name = new_bridge


def reset_bridge() -> None:
    set_bridge("native")


def bridge_out(native_arr: NDArray) -> Any:
    return _CONVERTERS[_choice.name](native_arr)


@contextlib.contextmanager
def _using(name: str) -> Iterator[None]:
    previous = _choice.name
    set_bridge(name)
    try:
        yield
    finally:
        set_bridge(previous)


def use_torch() -> contextlib.AbstractContextManager[None]:
    return _using("torch")


def use_tensorflow() -> contextlib.AbstractContextManager[None]:
    return _using("tensorflow")
