"""Environment variables that the layer works out from others.

A value that the user or a scheduler set is never replaced. To tell the two apart, the layer sets a marker variable
beside each variable that it derives. Children inherit the markers, so a child that is given a new CUDA_VISIBLE_DEVICES
knows that it may replace the inherited ASCEND_RT_VISIBLE_DEVICES.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from npu_compat.core.edits import Edits

MARKER_PREFIX = "_NPU_COMPAT_SET_"

# The variables that we removed along with their source. A script that still deletes one must not get a KeyError.
_withdrawn: set[str] = set()


class Rule(NamedTuple):
    sources: tuple[str, ...]
    target: str
    update: Callable[[], None]  # Runs at once, and whenever a source changes.


class _BulkChange(threading.local):
    names: list[str] | None = None  # The variables that the running clear() or update() has changed so far.


def chosen_by_user(name: str, environment: Mapping[str, str] = os.environ) -> bool:
    return name in environment and environment.get(MARKER_PREFIX + name) != environment[name]


def offer(name: str, value: str | None) -> None:
    """Set a variable, or unset it for None, unless the user has set it."""
    marker = MARKER_PREFIX + name
    if chosen_by_user(name):
        os.environ.pop(marker, None)
    elif value is not None:
        os.environ[name] = value
        os.environ[marker] = value
    elif name in os.environ:
        del os.environ[name]
        os.environ.pop(marker, None)
        _withdrawn.update((name, marker))


def offer_until_undone(edits: Edits, name: str, value: str) -> None:
    offer(name, value)
    edits.on_undo(lambda: offer(name, None))


def follow(edits: Edits, rules: Sequence[Rule]) -> None:
    """Keep each rule's target up to date, as the script changes ``os.environ``."""
    by_source = {source: rule for rule in rules for source in rule.sources}
    targets = {rule.target for rule in rules}

    bulk = _BulkChange()

    def changed(name: str) -> None:
        if bulk.names is not None:
            bulk.names.append(name)
            return
        if name in targets and os.environ.pop(MARKER_PREFIX + name, None) is not None:
            _withdrawn.add(MARKER_PREFIX + name)  # A target that the user sets is theirs, even with our value.
        if name in by_source:
            by_source[name].update()

    def setting(original: Any, environ: Any, name: str, value: str) -> None:
        original(environ, name, value)
        if environ is os.environ:
            changed(name)

    def deleting(original: Any, environ: Any, name: str) -> None:
        if environ is not os.environ:
            original(environ, name)
        elif name in environ or name not in _withdrawn:
            original(environ, name)
            changed(name)

    def as_one_change(original: Any, environ: Any, /, *args: Any, **kwargs: Any) -> None:
        """mock.patch.dict restores os.environ by clear() and update(). The states in between mean nothing."""
        if environ is not os.environ or bulk.names is not None:
            original(environ, *args, **kwargs)
            return
        names = bulk.names = []
        try:
            original(environ, *args, **kwargs)
        finally:
            bulk.names = None
        # A target that comes with its marker is our own value being restored, not the user's choice.
        for name in sorted(dict.fromkeys(names), key=lambda name: name not in targets):
            if MARKER_PREFIX + name not in names:
                changed(name)
            elif name in by_source:
                by_source[name].update()

    def withdraw_all() -> None:
        for target in targets:
            offer(target, None)

    edits.on_undo(withdraw_all)
    edits.wrap_with(os._Environ, "__setitem__", setting)
    edits.wrap_with(os._Environ, "__delitem__", deleting)
    for method in ("clear", "update"):
        edits.wrap_with(os._Environ, method, as_one_change)
    for rule in rules:
        rule.update()
