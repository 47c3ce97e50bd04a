"""A card's type and a group's backend are a subclass of str, which PyYAML would refuse or write as an object."""

from __future__ import annotations

import sys

from npu_compat.core.edits import Edits
from npu_compat.patches.names import Alias


def write_names_as_text(edits: Edits) -> None:
    for name in ("SafeDumper", "Dumper", "CSafeDumper", "CDumper"):
        if dumper := getattr(sys.modules["yaml"], name, None):
            edits.set_item(dumper.yaml_representers, Alias, lambda dumper, alias: dumper.represent_str(alias[:]))
