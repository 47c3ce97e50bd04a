"""A card's type and a group's backend are a subclass of str, which these libraries refuse or write as an object."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.patches.names import Alias


def pyyaml(edits: Edits) -> None:
    for name in ("SafeDumper", "Dumper", "CSafeDumper", "CDumper"):
        if dumper := getattr(sys.modules["yaml"], name, None):
            edits.set_item(dumper.yaml_representers, Alias, lambda dumper, alias: dumper.represent_str(alias[:]))


def omegaconf(edits: Edits) -> None:
    def as_text(store: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, value, flags=None: store(self, value[:] if type(value) is Alias else value, flags)

    edits.wrap(sys.modules["omegaconf"].ValueNode, "_set_value", as_text)
