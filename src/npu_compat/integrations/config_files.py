"""Lets configuration libraries store a card's type and a process group's backend as plain text.

`device.type` and `get_backend()` return a subclass of str, which OmegaConf rejects and PyYAML writes as an object.
"""

import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.patches.devices.names import Alias


def pyyaml(edits: Edits) -> None:
    yaml = sys.modules["yaml"]
    for dumper in (yaml.SafeDumper, yaml.Dumper, *((yaml.CSafeDumper, yaml.CDumper) if yaml.__with_libyaml__ else ())):
        edits.set_item(dumper.yaml_representers, Alias, lambda dumper, alias: dumper.represent_str(alias[:]))


def omegaconf(edits: Edits) -> None:
    def as_text(store: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, value, flags=None: store(self, value[:] if type(value) is Alias else value, flags)

    edits.wrap(sys.modules["omegaconf"].ValueNode, "_set_value", as_text)
